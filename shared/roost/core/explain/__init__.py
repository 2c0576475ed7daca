"""Puts the reason of a wait into words: a detail with names and numbers, and a fix.

The codes and their evidence come from `feasibility`. Words are made only when someone asks for
them, and may plan again to find a fix. Scheduling policy cannot import this package.

Start at `explainer`, which hands each kind of evidence to the module that words it: `impossible`,
`busy`, `growth`, `limits`, `deadlock`, `blocked`, `inside_group`, `starting` or `crash_loop`.
`task_waits` words the wait of a single task. The other modules make parts that several share.
"""
