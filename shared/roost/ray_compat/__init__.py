"""Internal: what makes `import ray` give Roost, under `roost run --as-ray`.

- `as_ray` installs the import hook in a process. The folder `as_ray_path` passes it on to
  subprocesses.
- `finder` is that hook, and `ray_module` the modules that it makes of Roost's names.
- `public_modules` lists Roost's own modules. `wheel` finds Ray's wheel, and lists the modules that
  load from it unchanged, such as Tune, Train and Data.
- `adapter` has the private names of Ray's core that those modules use, and `members` the private
  members of its classes.
- `arrow` and `progress_bars` do for Data what Ray's own workers and drivers do.
- `pools` launches nodes for `Pool` and joblib, and spreads their actors.
- `refusals` says what is missing, and `versions` what is wrong with a wheel's version.
"""
