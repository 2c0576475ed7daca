"""Internal: everything that Roost keeps in Redis, and the connection to it.

`cluster_store` is the handle that the other modules take. It reaches Redis through `connection`,
`sentinels`, `redis_client` and `redis_url`. `log`, `leadership`, `actor_backups`, `jobs`, `output`,
`malformed_reports`, `metric_totals` and `service_list` each look after their own keys. `positions`
and `data_loss` detect that Redis has lost data, and `healing` stores it again. `outages` and
`log_errors` describe what can go wrong. `memory` measures how full Redis is, and stores the
budgets. Nothing here decides anything.
"""
