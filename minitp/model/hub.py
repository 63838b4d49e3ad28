"""One revision of a model on the Hugging Face hub, through the cache that huggingface_hub keeps.

    models--OWNER--NAME/refs/main              the revision in use: a commit
    models--OWNER--NAME/snapshots/COMMIT/FILE  a file of that revision
    models--OWNER--NAME/.no_exist/COMMIT/FILE  the hub has said that this revision has no such file

huggingface_hub is imported late, because that is slow and a model in a folder does not need it.
"""

import re
from functools import partial
from pathlib import Path
from typing import Any

from .retries import Unavailable, patiently

_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT = 10  # seconds for the hub to begin its answer


class NoNetwork(ConnectionError):
    """The hub could not be reached at all, or HF_HUB_OFFLINE is set."""


class HubModel:
    """It keeps to the revision in the cache. Only with none there does it take the hub's newest."""

    def __init__(self, name: str) -> None:
        from huggingface_hub import constants

        self.name = name
        self._cache = Path(constants.HF_HUB_CACHE).absolute()
        self._folder = self._cache / f"models--{name.replace('/', '--')}"
        self.revision = self._revision_in_cache()

    def cached(self, file: str) -> Path | None:
        if self.revision is None:
            return None
        path = self._folder / "snapshots" / self.revision / file
        return path if path.is_file() else None

    def fetch(self, file: str, quietly: bool = False) -> Path | None:
        """The file, from the cache if it is there. None means that the hub has no such file, and nothing else."""
        from huggingface_hub import errors

        try:
            self.revision = self.revision or self._settle_on(patiently(partial(self._newest_revision, file)))
            absent = self._folder / ".no_exist" / self.revision / file
            if (path := self.cached(file)) or absent.exists():
                return path
            if (path := patiently(partial(self._download, file, quietly))) is None:
                absent.parent.mkdir(parents=True, exist_ok=True)
                absent.touch()
            return path
        except errors.GatedRepoError:
            raise PermissionError(f"{self.name} is gated: accept its terms, then run `hf auth login`.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError, _NoSuchModel):
            raise FileNotFoundError(f"{self.name!r} is neither a folder nor a model on the hub.") from None
        except (errors.RevisionNotFoundError, _NoSuchRevision):
            raise FileNotFoundError(
                f"the cache holds revision {self.revision} of {self.name} without its {file}, and the hub no longer "
                f"has that revision. `hf download {self.name} config.json` moves the cache to the newest."
            ) from None
        except Exception as error:  # the hub's HTTP client has errors of its own
            if isinstance(error, OSError) and error.errno is not None:  # such as a full disk
                raise
            raise self._connection_error(file, error) from error

    def _connection_error(self, file: str, error: Exception) -> ConnectionError:
        failed = f"{self.name!r} is not a folder, and its {file} could not be fetched from the Hugging Face hub"
        if isinstance(error, Unavailable):
            return ConnectionError(f"{failed}: {error}")
        if (response := getattr(error, "response", None)) is not None:
            return ConnectionError(f"{failed}: it answered HTTP {response.status_code} {response.reason_phrase}.")
        if type(error).__name__ in ("ConnectError", "ConnectTimeout", "ProxyError", "OfflineModeIsEnabled"):
            return NoNetwork(f"{failed}, which cannot be reached ({type(error).__name__}).")
        return ConnectionError(f"{failed} ({type(error).__name__}: {error}).")

    def _revision_in_cache(self) -> str | None:
        ref = self._folder / "refs" / "main"
        revision = ref.read_text(errors="replace").strip() if ref.is_file() else ""
        return revision if _COMMIT.fullmatch(revision) else None

    def _newest_revision(self, file: str) -> str:
        found, revision = self._look_up(file, "main")
        if not found and revision is None:
            raise _NoSuchModel
        if not _COMMIT.fullmatch(revision or ""):
            raise ValueError("its answer names no revision, so check HF_ENDPOINT and any proxy")
        return str(revision)

    def _settle_on(self, revision: str) -> str:
        """Ranks ask at slightly different times, so they may hear of different revisions. The first to write wins."""
        from huggingface_hub.utils import WeakFileLock

        ref, lock = self._folder / "refs" / "main", self._cache / ".locks" / self._folder.name / "main.lock"
        for path in (ref, lock):
            path.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):
            if earlier := self._revision_in_cache():
                return earlier
            ref.write_text(revision)
        return revision

    def _download(self, file: str, quietly: bool) -> Path | None:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import tqdm

        # Ask first: with no network, the download itself would keep trying for half a minute.
        found, revision = self._look_up(file, self.revision)
        if not found:
            # A mirror's bare 404 does not say whether it lacks the file or the whole revision.
            if revision is None and not self._look_up("config.json", self.revision)[0]:
                raise _NoSuchRevision
            return None
        options: dict[str, Any] = {"tqdm_class": partial(tqdm, disable=True)} if quietly else {}
        return Path(hf_hub_download(self.name, file, revision=self.revision, cache_dir=self._cache, **options))

    def _look_up(self, file: str, revision: str | None) -> tuple[bool, str | None]:
        """Whether the hub has the file, and the commit that its answer names."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        try:
            url = hf_hub_url(self.name, file, revision=revision)
            return True, get_hf_file_metadata(url, timeout=_TIMEOUT).commit_hash
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except errors.HfHubHTTPError as error:
            if error.response.status_code != 404:
                raise
            return False, error.response.headers.get("X-Repo-Commit")


class _NoSuchModel(Exception):
    pass


class _NoSuchRevision(Exception):
    pass
