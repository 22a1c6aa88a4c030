"""All requests to the Hugging Face Hub."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import huggingface_hub
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, errors, snapshot_download
from huggingface_hub.utils._validators import validate_repo_id
from huggingface_hub.utils.tqdm import disable_progress_bars

from zoo.hub.failures import LOG_IN, RETRIED_STATUSES, HubError, call_with_retries, convert_hub_errors
from zoo.storage.agent_config import AGENT_FILES, CONFIG, WEIGHTS, AgentConfig
from zoo.storage.documents import ForeignDocumentError
from zoo.utils.errors import ZooError
from zoo.utils.files import write_text
from zoo.utils.version import get_installed_version

# The files that the Hub creates in every new repository.
INITIAL_FILES = {".gitattributes"}

logger = logging.getLogger("zoo")


@dataclass(frozen=True)
class Repo:
    id: str
    revision: str | None = None

    @classmethod
    def parse(cls, name: str, revision: str | None = None) -> Repo:
        """Parse `user/repo`, `hf://user/repo` or a Hub URL, each with or without a revision."""
        address = re.sub(r"^git@(hf|huggingface)\.co:", "", name)
        address = re.sub(r"\.git/?$", "", re.sub(r"/commit/([0-9a-f]{7,40})/?$", r"/tree/\1", address))
        uri = None
        with suppress(ValueError):
            uri = huggingface_hub.parse_hf_uri(address if "://" in address else f"hf://{address}", constants.ENDPOINT)
        # The client ends a revision at its first slash, and takes the rest of `feature/x` for a path.
        segments = [each for each in uri.path_in_repo.split("/") if each and each not in AGENT_FILES] if uri else []
        if uri is None or uri.type != "model" or (segments and not uri.revision):
            remedy = "Write user/name or hf://user/name@revision, with only letters, digits and -_. in the names."
            raise ZooError(f"{name!r} is not a model repository on the Hub. {remedy}")
        address_revision = uri.revision and "/".join([uri.revision, *segments])
        if revision and address_revision and revision != address_revision:
            raise ZooError(f"{name} already names a revision, and it isn't {revision!r}.")
        return cls(uri.id, revision or address_revision)

    @classmethod
    def parse_push_target(cls, name: str) -> Repo:
        """Parse the target of a push. A name without a user belongs to the token's owner."""
        with suppress(errors.HFValidationError):
            validate_repo_id(name)
            return cls(name)
        repo = cls.parse(name)
        if repo.revision not in (None, constants.DEFAULT_REVISION):
            raise ZooError(f"zoo pushes to the main branch. Leave the revision out: {repo.id}")
        return repo

    def __str__(self) -> str:
        return f"hf://{self.id}" + (f"@{self.revision}" if self.revision else "")


@dataclass(frozen=True)
class Head:
    """The newest commit of a repository's main branch."""

    commit: str
    is_private: bool
    files: frozenset[str]


def download_agent(repo: Repo, allows_stale: bool = True) -> Path:
    """Return the agent's directory in the Hub cache. With `allows_stale`, fall back to a cached copy on failure."""
    try:
        return _download_newest(repo)
    except HubError as error:
        is_offline = constants.is_offline_mode()
        if not (allows_stale or is_offline) or (cached := _find_cached(repo)) is None:
            raise
        reason = "HF_HUB_OFFLINE is set." if is_offline else error
        logger.warning("Using the cached copy of %s, which may be out of date. %s", repo, reason)
        return cached


def read_head(repo: Repo) -> Head:
    with convert_hub_errors(repo.id):
        info = call_with_retries(lambda: _make_api().repo_info(repo.id))
        files = call_with_retries(lambda: _make_api().list_repo_files(repo.id, revision=info.sha))
    return Head(str(info.sha), bool(info.private), frozenset(files))


def download_files(repo: Repo, commit: str, names: Sequence[str]) -> Path:
    """Download `names` and return the commit's cache directory, without updating the cache's branch references."""

    def fetch_files() -> Path:
        # `snapshot_download` would hide an error wherever the cache holds some of the files.
        present = set(names).intersection(_make_api().list_repo_files(repo.id, revision=commit))
        paths = [_make_api().hf_hub_download(repo.id, name, revision=commit) for name in sorted(present)]
        return Path(paths[0]).parent if paths else Path(constants.HF_HUB_CACHE, commit)

    with convert_hub_errors(repo.id, repo.revision), disable_progress_bars():
        return call_with_retries(fetch_files)


@contextmanager
def replace_cache_path_in_errors(repo: Repo, directory: Path) -> Iterator[None]:
    """Replace `directory`, the cache path, with the repository's address in `ZooError` messages."""
    try:
        yield
    except ZooError as error:
        raise ZooError(str(error).replace(str(directory), str(repo))) from None


def require_push_access() -> None:
    if constants.is_offline_mode():
        raise ZooError("HF_HUB_OFFLINE is set, so nothing can be pushed. Unset it.")
    if not huggingface_hub.get_token():
        raise ZooError(f"Pushing needs a Hugging Face token with write access: {LOG_IN}.")


@contextmanager
def ensure_repo(repo: Repo, public: bool) -> Iterator[Repo]:
    """Create the repository if needed, and yield it with its full id. Delete a new, empty one if the block raises."""
    create = partial(_make_api().create_repo, repo.id, private=not public)
    with convert_hub_errors(repo.id):
        try:
            # Only the success of this call proves that the repository is new.
            url, is_new = call_with_retries(create), True
        except errors.HfHubHTTPError as error:
            if error.response.status_code in RETRIED_STATUSES:
                raise
            url, is_new = call_with_retries(partial(create, exist_ok=True)), False
    repo = Repo(url.repo_id)
    try:
        yield repo
    except BaseException:
        if is_new:
            _delete_if_empty(repo)
        raise


def commit_files(repo: Repo, directory: Path, parent: str, deletions: Sequence[str], message: str) -> str:
    """Upload the files in `directory`, and return the repository's URL. Fails unless `parent` is still the head."""

    def create_commit() -> None:
        additions = [CommitOperationAdd(path.name, path) for path in sorted(directory.iterdir())]
        removals = map(CommitOperationDelete, deletions)
        _make_api().create_commit(repo.id, [*additions, *removals], commit_message=message, parent_commit=parent)

    with convert_hub_errors(repo.id), disable_progress_bars():
        call_with_retries(create_commit)
    return f"{_make_api().endpoint}/{repo.id}"


def _download_newest(repo: Repo) -> Path:
    """Download the config first and validate it, since the weights of other libraries' models can be very large."""
    with convert_hub_errors(repo.id, repo.revision):
        commit = str(call_with_retries(lambda: _make_api().repo_info(repo.id, revision=repo.revision)).sha)
    directory = download_files(repo, commit, [CONFIG])
    if not (directory / CONFIG).is_file():
        raise ZooError(f"{repo} is not a zoo agent: it has no {CONFIG}.")
    with replace_cache_path_in_errors(repo, directory):
        try:
            AgentConfig.from_directory(directory)
        except ForeignDocumentError:
            raise ZooError(f"{repo} is not a zoo agent: its {CONFIG} belongs to another library.") from None
    download_files(repo, commit, AGENT_FILES)
    if not (directory / WEIGHTS).is_file():
        raise ZooError(f"{repo} is not a complete zoo agent: it has no {WEIGHTS}.")
    if repo.revision != commit:
        # Written last, so that a failed download leaves the branch at the complete agent that it had.
        reference = directory.parents[1] / "refs" / (repo.revision or constants.DEFAULT_REVISION)
        with suppress(OSError):  # The cache may be read-only.
            reference.parent.mkdir(parents=True, exist_ok=True)
            write_text(reference, commit)
    return directory


def _find_cached(repo: Repo) -> Path | None:
    names = [CONFIG, WEIGHTS]
    with suppress(errors.LocalEntryNotFoundError):
        cached = snapshot_download(repo.id, revision=repo.revision, allow_patterns=names, local_files_only=True)
        return Path(cached) if all(Path(cached, name).is_file() for name in names) else None
    return None


def _make_api() -> HfApi:
    return HfApi(library_name="zoo", library_version=get_installed_version())


def _delete_if_empty(repo: Repo) -> None:
    """Delete the repository unless it has files: a commit's response may have been lost, or another user committed."""
    try:
        with convert_hub_errors(repo.id):
            if INITIAL_FILES.issuperset(_make_api().list_repo_files(repo.id)):
                _make_api().delete_repo(repo.id)
    except ZooError:
        logger.warning("The new repository %s may be left empty. Push again, or delete it on the Hub.", repo.id)
