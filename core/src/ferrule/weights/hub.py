"""One commit of a repository on the Hugging Face hub, and its files in the hub's cache.

huggingface_hub is imported on use: a cached file of a known commit needs neither it nor the hub.
"""

import glob
import logging
import re
import sys
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ferrule._progress import Progress

logger = logging.getLogger(__name__)

_COMMIT = re.compile("[0-9a-f]{40}")
_WEIGHTS = re.compile(r".*\.(safetensors|bin|gguf)", re.IGNORECASE)
_ONE_FORM_OF_WEIGHTS = re.compile(r"\w+\.(safetensors|bin)(\.index\.json)?")
# Configs, tokenizers, chat templates and code.
_SMALL = re.compile(
    r"[^/]*\.(json|jinja|txt|model|tiktoken|spm|codes|py)|(tokenizer|vocab)\.[^/]*"
    r"|additional_chat_templates/[^/]*"
)
# transformers would take a tokenizer that lacks one of these for whole.
_OF_THE_TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json|chat_template\.jinja"
)
_PATIENCE_SECONDS = 5  # with the hub, when the cache can answer in its place
_HINTS = "check the name, the revision and the network, and try again"
_TOKEN_HINT = "for a private or gated model pass hf_token, or under Ray set HF_TOKEN on each node"


class Snapshot:
    """Resolves its revision once. A file is absent only if the hub has said so.

    The cache's record of a branch is what starts a model while the hub is out of reach. So it moves
    to a new commit only once that commit's files are here too.
    """

    def __init__(
        self, name: str, revision: str | None, cache_dir: str | None, token: str | bool | None
    ) -> None:
        from huggingface_hub import constants

        self._name, self._token = name, token
        self._cache = Path(cache_dir or constants.HF_HUB_CACHE).expanduser()
        self._repository = self._cache / "--".join(["models", *name.split("/")])
        self._ref = self._repository / "refs" / (revision or "main")
        self._listing: Collection[str] | None = None
        self._outage: Exception | None = None
        self.superseded: Path | None = None
        """The folder of the branch's last commit, while the cache still names that one."""
        self.commit = self._resolve(revision)
        self.folder = self._repository / "snapshots" / self.commit

    def names(self) -> Collection[str]:
        """The commit's files. If they cannot be listed, those that are cached."""
        if (listing := self._list()) is not None:
            return listing
        if not self.folder.is_dir():
            raise self._failure("list of files", self._outage) from self._outage
        return list(files_in(self.folder))

    def has(self, filename: str) -> bool:
        from huggingface_hub import constants

        if (self.folder / filename).is_file():
            return True
        if self._was_not_found(filename):
            return False
        if (listing := self._list()) is not None:
            return filename in listing
        if _ONE_FORM_OF_WEIGHTS.fullmatch(filename) and has_weights(self.folder):
            return False  # the caller goes on to the form that is cached
        if not (constants.HF_HUB_OFFLINE and self.folder.is_dir()):
            raise self._failure(filename, self._outage) from self._outage
        message = "HF_HUB_OFFLINE is set and %s of %r is not cached: going on as if it had none"
        logger.warning(message, filename, self._name)
        return False

    def fetch(self, filenames: Sequence[str]) -> None:
        """Download those that are not cached. A small file brings the other small ones along."""
        if missing := self._missing(filenames):
            along = self._small_files() if any(map(_SMALL.fullmatch, missing)) else []
            self._download([*missing, *along], needed=missing)
        if self.superseded and any(map(_WEIGHTS.fullmatch, filenames)):
            self._record(self.commit)

    def fetch_small_files(self) -> None:
        """Download all that is not weights. While the hub is down, the tokenizer is enough."""
        if missing := self._missing(self._small_files()):
            needed = missing  # without that file, any may hold the vocabulary
            if "tokenizer.json" in self.names():
                needed = list(filter(_OF_THE_TOKENIZER.fullmatch, missing))
            self._download(missing, needed=needed)
        if self.superseded and not has_weights(self.superseded):
            self._record(self.commit)

    def _resolve(self, revision: str | None) -> str:
        if revision and _COMMIT.fullmatch(revision):
            return revision
        from huggingface_hub import errors

        known = None
        with suppress(OSError, ValueError):
            known = self._ref.read_text().strip()
        if commit := self._ask(revision, has_fallback=bool(known)):
            if not known:
                self._record(commit)
            elif known != commit:
                self.superseded = self._repository / "snapshots" / known
            return commit
        if not known or isinstance(self._outage, errors.RevisionNotFoundError):
            raise self._failure(f"revision {revision or 'main'!r}", self._outage) from self._outage
        if not isinstance(self._outage, errors.OfflineModeIsEnabled):
            message = "Using the cached commit %s of %r, as %s"
            logger.warning(message, known, self._name, _reason(self._outage))
        return known

    def _ask(self, revision: str | None, *, has_fallback: bool) -> str | None:
        """Get a revision's commit and its listing, in one try.

        `resolve_revision` has no time limit, and records the branch before any file is here.
        """
        from huggingface_hub import HfApi, constants

        limit = constants.HF_HUB_ETAG_TIMEOUT
        try:
            info = HfApi(token=self._token).model_info(
                self._name,
                revision=revision,
                timeout=min(limit, _PATIENCE_SECONDS) if has_fallback else limit,
            )
            if not _COMMIT.fullmatch(info.sha or "") or info.siblings is None:
                raise ValueError("its answer has no commit, or no files")
        except Exception as error:  # the HTTP library, and so its errors, vary with the version
            self._outage = error
            return None
        self._listing = {each.rfilename for each in info.siblings}
        return info.sha

    def _list(self) -> Collection[str] | None:
        from huggingface_hub import errors, get_cached_repo_tree

        if self._listing is None:
            try:
                tree = get_cached_repo_tree(self._name, revision=self.commit, cache_dir=self._cache)
                self._listing = {each.path for each in tree}
            except (errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
                if not self._outage:
                    self._ask(self.commit, has_fallback=self.folder.is_dir())
        return self._listing

    def _download(self, filenames: list[str], *, needed: list[str]) -> None:
        from huggingface_hub import snapshot_download, utils

        if not needed and (self._outage or not self._ask(self.commit, has_fallback=True)):
            return  # the library would retry for half a minute
        failure = None
        if weights := list(filter(_WEIGHTS.fullmatch, filenames)):
            more = f" and {len(weights) - 1} more" * (len(weights) > 1)
            logger.info("Downloading %s%s of %r into %s", weights[0], more, self._name, self._cache)
        is_logged = not sys.stderr.isatty() and not utils.are_progress_bars_disabled()
        try:
            snapshot_download(
                self._name,
                revision=self.commit,
                allow_patterns=list(map(glob.escape, filenames)),
                cache_dir=self._cache,
                token=self._token,
                tqdm_class=_DownloadLines if is_logged else None,  # type: ignore[arg-type]
            )
        except Exception as error:
            failure = error
        for name in self._missing(needed):  # it also returns calmly if it cannot list the files
            if not failure or filenames == [name]:
                raise self._failure(name, failure or self._outage) from failure
            self._download([name], needed=[name])  # another file's failure may have cancelled it

    def _small_files(self) -> list[str]:
        return [n for n in self.names() if _SMALL.fullmatch(n) and not _WEIGHTS.fullmatch(n)]

    def _missing(self, filenames: Sequence[str]) -> list[str]:
        uncached = (name for name in filenames if not (self.folder / name).is_file())
        return [name for name in uncached if not self._was_not_found(name)]

    def _was_not_found(self, filename: str) -> bool:
        """huggingface_hub notes each 404."""
        return (self._repository / ".no_exist" / self.commit / filename).is_file()

    def _record(self, commit: str) -> None:
        self.superseded = None
        draft = self._repository / f"{uuid.uuid4()}.tmp"
        with suppress(OSError):  # the cache may be read-only
            self._ref.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(commit)
            draft.replace(self._ref)

    def _failure(self, what: str, error: BaseException | None) -> FileNotFoundError:
        from huggingface_hub import errors

        if isinstance(error, errors.HFValidationError):
            return FileNotFoundError(
                f"model {self._name!r} is not a folder, nor a hub name like 'owner/model'"
            )
        status = _status(error)
        hints = [_HINTS, *[_TOKEN_HINT] * (status in (401, 403, 404))]
        snapshots = filter(has_weights, self._repository.glob("snapshots/*"))
        if whole := [each.name for each in snapshots]:
            hints.append(
                f"the cache has weights of the revision {', '.join(whole)}, and HF_HUB_OFFLINE=1 "
                "makes do with the cache"
            )
        return FileNotFoundError(
            f"model {self._name!r} is not a folder, and its {what} is not cached and could not be "
            f"fetched, as {_reason(error)}; {'; '.join(hints)}"
        )


class _DownloadLines(Progress):
    """The library counts files, bytes received and bytes written. The last says nothing more."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._is_repeat = options.get("desc", "").startswith("Reconstructing")
        super().__init__(*args, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        return not self._is_repeat and super().display(msg, pos)


def files_in(folder: Path) -> Iterator[str]:
    return (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def has_weights(folder: Path) -> bool:
    return any(map(_WEIGHTS.fullmatch, files_in(folder)))


def _status(error: BaseException | None) -> int | None:
    while error:
        response: Any = getattr(error, "response", None)
        if response is not None:
            return int(response.status_code)
        error = error.__cause__
    return None


def _reason(error: BaseException | None) -> str:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    if status := _status(error):
        return f"the hub answered with status {status}"
    if error is None:
        return "the hub did not list the files"
    cause = error.__cause__ or error
    return f"the request failed ({type(cause).__name__}: {' '.join(str(cause).split()):.200})"
