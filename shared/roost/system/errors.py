"""Failures of the cluster's plumbing. Their messages are for people, and hold no secret."""


class ClusterError(Exception):
    """Something that the user can mend: a wrong token, a taken port, no cluster."""


class Unavailable(ClusterError):
    """Redis or a service does not answer. It may later."""


class TlsError(ClusterError):
    """A certificate is unusable, or the two ends disagree about TLS. Waiting will not mend it."""


class Fenced(Exception):
    """The append was refused: there is another leader, or the log is not where this one left it."""


class Trimmed(ClusterError):
    """That part of the log is no longer kept. A follower starts again from a snapshot."""
