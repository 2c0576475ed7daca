"""Internal: the `roost` command.

`definitions` declares each command's options and help, and `commands` does its work. `local`
starts and stops a cluster on this machine, and `control` talks to one that runs. `inputs` reads
what the user gave, `pages` lays out the answers, and `output` writes to the terminal. `containers`
has the steps that compose and Helm run. Much of a command's time is imports, so heavy ones are
made inside the function that needs them.
"""
