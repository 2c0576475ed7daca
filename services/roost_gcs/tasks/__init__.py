"""Answers questions from the records that homes store of their tasks.

`reading` fetches the records. `lookup` finds what a user's id or name stands for, `listing` answers
`ListTasks`, and `chains` follows a failure to its first cause. `masking` hides secrets in both.
"""
