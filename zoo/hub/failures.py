"""Retrying transient Hub failures, and converting the others to one-line errors."""

import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import httpx2
from huggingface_hub import constants, errors, get_session, get_token
from huggingface_hub.utils._http import hf_raise_for_status

from zoo.utils.errors import ZooError

LOG_IN = "run `hf auth login`, or set HF_TOKEN"
RETRIED_STATUSES = (429, 503)
RETRY_DELAYS = (1.0, 2.0, 4.0)
MAX_RETRY_DELAY = 60
REMEDIES = {
    402: "Free some storage on the Hub, or upgrade the account.",
    408: "Try again later.",
    409: "The repository changed meanwhile. Try again.",
    412: "The repository changed meanwhile. Look at its new commit, then try again.",
    413: "A file is too large for the Hub.",
    429: "The rate limit is reached. Try again later.",
}

logger = logging.getLogger("zoo")


class HubError(ZooError):
    """A request to the Hub failed."""


def call_with_retries[Result](call: Callable[[], Result]) -> Result:
    """Retry `call` on `RETRIED_STATUSES`. huggingface_hub retries file transfers itself, but not API calls."""
    for default_delay in RETRY_DELAYS:
        try:
            return call()
        except errors.HfHubHTTPError as error:
            response = error.response
            retry_after = response.headers.get("Retry-After", "")
            delay = int(retry_after) if retry_after.isdecimal() else default_delay
            is_api_call = "/api/" in response.url.path
            if response.status_code not in RETRIED_STATUSES or not is_api_call or delay > MAX_RETRY_DELAY:
                raise
            logger.info("The Hub answered %d. Retrying in %g s.", response.status_code, delay)
            time.sleep(delay)
    return call()


@contextmanager
def convert_hub_errors(repo_id: str, revision: str | None = None) -> Iterator[None]:
    hooks = get_session().event_hooks["response"]
    hooks.append(_check_validation_status)
    try:
        yield
    # Xet, the default transport, raises ConnectionError and RuntimeError; a rejected card is a ValueError.
    except (httpx2.HTTPError, errors.XetDownloadError, OSError, RuntimeError, ValueError) as error:
        raise HubError(_explain_error(error, repo_id, revision)) from None
    finally:
        hooks.remove(_check_validation_status)


def _check_validation_status(response: httpx2.Response) -> None:
    """Raise for an error status. huggingface_hub parses this response first, which fails on a gateway's HTML."""
    if response.url.path.endswith("/api/validate-yaml") and response.status_code > httpx2.codes.BAD_REQUEST:
        response.read()
        hf_raise_for_status(response)


def _explain_error(error: BaseException, repo_id: str, revision: str | None) -> str:
    if constants.is_offline_mode():
        return f"hf://{repo_id} is not in the cache, and HF_HUB_OFFLINE is set. Unset it to download."
    if isinstance(error, errors.HfHubHTTPError):
        return _explain_response(error, repo_id, revision)
    # A failed download is reported as a cache miss, with the real reason as its cause.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return _explain_error(error.__cause__, repo_id, revision)
    if isinstance(error, httpx2.HTTPError | ConnectionError | TimeoutError):
        return f"The Hub at {constants.ENDPOINT} can't be reached ({_format_one_line(error)}). Check the network."
    if isinstance(error, json.JSONDecodeError):
        return f"The response from {constants.ENDPOINT} is not the Hub's. Check the network, any proxy and HF_ENDPOINT."
    if isinstance(error.__cause__, httpx2.HTTPError):
        return f"{_format_one_line(error)}. {_explain_error(error.__cause__, repo_id, revision)}"
    return f"The transfer of {repo_id} failed: {_format_one_line(error)}."


def _explain_response(error: errors.HfHubHTTPError, repo_id: str, revision: str | None) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"hf://{repo_id} is gated. Ask for access on its page, then {LOG_IN}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo_id} has no revision {revision or constants.DEFAULT_REVISION!r}."
    if isinstance(error, errors.RepositoryNotFoundError):
        remedy = "your token can't read it" if get_token() else f"it is private: {LOG_IN}"
        return f"There is no repository {repo_id} on the Hub, or {remedy}."
    status, message = error.response.status_code, _format_one_line(error.server_message or "")
    if not message or message.startswith("<"):
        message = _format_one_line(error.response.reason_phrase)
    if status == httpx2.codes.UNAUTHORIZED:
        return f"The Hub didn't accept your token. For a new one, {LOG_IN}."
    if status == httpx2.codes.FORBIDDEN:
        return f"Your token lacks the right to do this with {repo_id} ({message}). Check the name and the token's role."
    remedy = "Try again later." if error.response.is_server_error else "It refuses this request as it is."
    return f"The Hub answered {status} for {repo_id} ({message}). {REMEDIES.get(status, remedy)}"


def _format_one_line(text: object) -> str:
    return "".join(filter(str.isprintable, " ".join(str(text).split())))[:200].rstrip(".")
