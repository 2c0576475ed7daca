"""Defines the errors that Roost's services and commands raise about the cluster itself.

Their messages are shown to people, so they must contain no secret.
"""


class ClusterError(Exception):
    """A failure that the user can fix, such as a wrong token, a taken port or no cluster."""


class Unavailable(ClusterError):
    """Redis or a service does not answer. A later try may succeed."""


class TlsError(ClusterError):
    """A certificate is unusable, or the two ends disagree about TLS. Retrying will not help."""
