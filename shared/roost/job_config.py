"""`JobConfig`, the settings of a job as one object, for `init(job_config=...)`."""

from roost.sdk.driver.job_config import JobConfig

__all__ = ["JobConfig"]
