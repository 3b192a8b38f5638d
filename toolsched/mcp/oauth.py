"""Signs in to a server that wants OAuth. The SDK runs the flow and refreshes the tokens."""

import os
import shlex
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from mcp.client import oauth
from mcp.client.oauth import OAuthError

from toolsched.core.errors import ConfigError
from toolsched.mcp.entry import OAuthConfig, ServerConfig
from toolsched.values.text import describe, label

FOLDER = Path("oauth", "v1")


class _TokenStore(oauth.FileOAuthStore):
    """Until somebody signs in it touches nothing, so a server without OAuth needs no home."""

    def __init__(self, folder: Path) -> None:
        # A key kept beside the file would add nothing to its permissions.
        super().__init__(folder, encryption_key=None)
        self._folder = folder

    async def get(self, key: oauth.StoreKey) -> str | None:
        return await super().get(key) if os.access(self._folder, os.F_OK) else None


def auth_for(config: ServerConfig) -> oauth.UserAuth | None:
    """What sends the stored token, and never opens a browser. `None` if the config rules it out."""
    if not (config.sign_in and config.oauth) or config.command or config.has_credentials:
        return None
    app = oauth.OAuthApp(
        "toolsched",
        store=_TokenStore(config.sign_in.home / FOLDER),
        client_metadata_url=config.oauth.client_metadata_url,
        server_settings={config.url: _settings(config.oauth)},
    )
    return app.auth(config.url, user_id="local")


async def sign_in(
    name: str,
    config: ServerConfig,
    scopes: Sequence[str] = (),
    open_url: Callable[[str], Awaitable[object]] | None = None,
) -> None:
    """Have the user authorize in a browser, adding `scopes` to those that they have."""
    try:
        if not (config.oauth and (auth := auth_for(config))):
            raise ValueError(
                'its entry has a "command", credentials of its own or "oauth": false. '
                'OAuth is for a "url" without an Authorization header'
            )
        if config.oauth.client_id and not config.oauth.issuer:
            # The server names its issuer, and must not choose who gets the client's secret.
            issuer = (await auth.discover()).authorization_server.issuer
            raise ValueError(f'if its clientId is from there, add "issuer": "{issuer}" to "oauth"')
        wanted = {"error": "insufficient_scope", "scope": " ".join(scopes)}
        step_up = oauth.Challenge(server_url=config.url, params=wanted) if scopes else None
        await oauth.authorize_in_browser(auth, step_up, open_url=open_url)
    except (OAuthError, ValueError) as error:
        raise ConfigError(f"cannot sign in to '{label(name)}': {_why(error)}") from None


def advice(error: OAuthError, config: ServerConfig) -> str:
    """Why a request has no token that the server takes, and the command that gets one."""
    if not (isinstance(error, oauth.AuthorizationRequiredError) and config.sign_in):
        return _why(error)
    command = list(config.sign_in.command)
    if (challenge := error.challenge) and challenge.insufficient_scope:
        command += [f"--oauth-scope={label(scope, 200)}" for scope in challenge.scopes[:20]]
    return f"{_why(error)}. To sign in, run `{shlex.join(command)}`"


def _why(error: Exception) -> str:
    """Without the authorization server's own description, which may quote a token."""
    if isinstance(error, oauth.PreRegistrationRequiredError):
        return (
            f"{label(error.issuer, 200)} does not register clients by itself. Register one there, "
            'and give its "clientId", "issuer" and "redirectUri" under "oauth" in the config'
        )
    cause = f" ({describe(error.__cause__)})" if isinstance(error.__cause__, OSError) else ""
    return label(f"{error}{cause}", 500)


def _settings(config: OAuthConfig) -> oauth.ServerSettings:
    client = None
    if config.client_id and config.issuer:
        client = oauth.RegisteredClient(
            issuer=config.issuer, client_id=config.client_id, client_secret=config.client_secret
        )
    on_port = f"http://localhost:{config.callback_port}/callback" if config.callback_port else None
    redirect_uri = config.redirect_uri or on_port
    return oauth.ServerSettings(
        client=client,
        issuer=config.issuer,
        scopes=config.scopes,
        redirect_uri=redirect_uri,
        allow_fixed_redirect_uri=bool(redirect_uri),
    )
