"""Runtime environments as users give them: their checks, and the files that they carry.

`validation` checks a `runtime_env`, and `environments` and `merging` make what a task carries.
`uploads` and `script_modules` store local files as objects. The raylet's installer also uses
`archives` for zip files, `downloads` and `buckets` for URLs, and `requirements` for pip and uv.
"""
