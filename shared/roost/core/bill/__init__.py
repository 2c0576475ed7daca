"""The bill: what the nodes cost, and who held them, worked out from the log's events alone.

`meter` folds the log and has the rules, `payers` says who pays for a lease or a bundle, and `spend`
has the sums. It takes no decision.
"""
