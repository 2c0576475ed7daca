"""The key that opens a cluster's dashboard, and the link that carries it."""

from roost.state_dir.folder import Setting

# Of the dashboard that a home's supervisor runs: where it is, or else why it did not start.
DASHBOARD_URL = Setting("", "dashboard-url")
DASHBOARD_PROBLEM = Setting("", "dashboard-problem")
KEY_PARAMETER = "key"
LINK_COMMAND = "roost dashboard --link"


def read_only_key(token: str) -> str:
    """Links get pasted into chats. The token, which runs code, cannot be had back from this."""
    return _derived(token, "key")[:32]


def cookie_name(token: str) -> str:
    """Cookies ignore ports, so two clusters on one host would otherwise sign each other out."""
    return f"roost-{_derived(token, 'cookie')[:12]}"


def sign_in_link(url: str, token: str) -> str:
    return f"{url.rstrip('/')}/?{KEY_PARAMETER}={read_only_key(token)}"


def _derived(token: str, purpose: str) -> str:
    # Late, as it would slow the start of every cluster.
    import hmac

    return hmac.new(token.encode(), f"roost dashboard {purpose}".encode(), "sha256").hexdigest()
