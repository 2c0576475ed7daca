"""Internal: the dashboard, which serves a read-only page, metrics and Ray's Jobs API.

`service` starts the server. Each request passes `request_guard`, and reaches one of the `routes`,
which ask the GCS through `control_plane_client`. The page itself is in `static`, and the Jobs API
in `ray_jobs`. `of_ray` serves the same page and metrics for a cluster that runs Ray.
"""
