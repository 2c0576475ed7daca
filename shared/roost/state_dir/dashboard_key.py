"""Derives the dashboard's read-only key from the cluster's token, and makes the sign-in link.

The dashboard checks the key. The CLI and `init()` print the link.
"""

from roost.state_dir.folder import TOKEN, Setting

# The supervisor stores one of these: its dashboard's URL, or why that did not start.
DASHBOARD_URL = Setting("", "dashboard-url")
DASHBOARD_PROBLEM = Setting("", "dashboard-problem")
KEY_PARAMETER = "key"
LINK_COMMAND = "roost dashboard --link"


def ray_settings(address: str) -> tuple[Setting, Setting]:
    """Return where the dashboard of the Ray cluster at HOST:PORT keeps its token and its URL.

    Each cluster has a token of its own, which is only there to make the key, and is never Ray's.
    """
    name = f"ray-dashboard-{address}"
    return Setting(TOKEN.variable, f"{name}-token"), Setting("", f"{name}-url")


def read_only_key(token: str) -> str:
    """Return the key that opens the dashboard.

    Links get pasted into chats, so the token, which can run code, cannot be worked out from it.
    """
    return _derived(token, "key")[:32]


def cookie_name(token: str) -> str:
    """Return a name for the sign-in cookie that is this cluster's own.

    Cookies ignore ports, so two clusters on one machine would otherwise sign each other out.
    """
    return f"roost-{_derived(token, 'cookie')[:12]}"


def sign_in_link(url: str, token: str) -> str:
    return f"{url.rstrip('/')}/?{KEY_PARAMETER}={read_only_key(token)}"


def _derived(token: str, purpose: str) -> str:
    # Imported late, as it would slow the start of every cluster.
    import hmac

    return hmac.new(token.encode(), f"roost dashboard {purpose}".encode(), "sha256").hexdigest()
