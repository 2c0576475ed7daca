"""Internal: the form in which a home records its tasks, and the GCS reads them.

`rows` has the records, and `roost.store.task_records` keeps them in Redis.
"""
