"""The link to the GCS: reports, long calls, and the words for a kill."""
