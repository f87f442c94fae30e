"""A bundle: decisions, binaries and selectors in one zip, which is read in place and never unpacked."""

from __future__ import annotations

import hashlib
import io
import itertools
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from tunewell.catalog.bundle_triton import is_tritons, require_fields
from tunewell.core.device import cpu_features
from tunewell.core.errors import Error, FormatError, refuse_newer, warn_once
from tunewell.core.records import Measurement, Problem, StoredDecision, canonical
from tunewell.formats.compression import ALWAYS_ALLOWED_BYTES, MOST_EXPANSION
from tunewell.selector import LARGEST_SELECTOR
from tunewell.store.codec import AnyRecord
from tunewell.store.json_file import decode_database, encode_database
from tunewell.store.json_text import JsonText
from tunewell.store.limits import in_pieces, screen_if_large
from tunewell.store.protocol import Database
from tunewell.store.whole_file import within_memory
from tunewell.toolchain.binaries import Binary

FORMAT, VERSION = "tunewell-bundle", 2  # One with no binary of Triton's is still written as version 1.
MANIFEST, DATABASE = "manifest.json", "database.json"
_JSON_MEMBERS = (MANIFEST, DATABASE)
LARGEST_MEMBER = 512 << 20
MOST_SELECTORS = 1000
# A value takes far more memory than its text, so a JSON member has a limit on its values too.
_MOST_VALUES_A_BYTE = 12
_ALWAYS_ALLOWED_VALUES = 2_000_000

_GPU_CODE, _TRITON_CODE, _SELECTOR = ".bin", ".triton", ".safetensors"
_REMEDY = "Copy the bundle again, or make it again with `tunewell bundle`."


class Bundle(Database):
    """The database is checked on opening, and each other member when it is first used."""

    is_bundle = True

    def __init__(self, path: Path) -> None:
        self.path = path
        with within_memory(path):
            manifest = self._manifest()
        self._checksums: dict[str, str] = manifest["sha256"]
        self._binaries: dict[str, list[dict[str, Any]]] = {}
        for about in manifest["binaries"]:
            self._binaries.setdefault(about["variant"], []).append(about)
        self.selectors: list[str] = manifest["selectors"]
        with within_memory(path):
            self._records = decode_database(self.member(DATABASE), f"{path}: {DATABASE}")

    def select(
        self, kind: type[AnyRecord], kernel: str | None, device: str | None, problem: Problem | None
    ) -> Iterator[AnyRecord]:
        return self._records.select(kind, kernel, device, problem)

    def binary(self, variant: str) -> Binary | None:
        """The variant's binary that uses the most of this CPU's features. One that needs more is not read."""
        features = cpu_features()
        runnable = [about for about in self._binaries.get(variant, ()) if features.issuperset(about["needs"])]
        for about in sorted(runnable, key=lambda about: -len(about["needs"])):
            try:
                return _binary(self.member(about["member"]), about)
            except FormatError as error:
                warn_once(("unusable", str(self.path)), str(error))
        return None

    def binaries(self) -> Iterator[Binary]:
        with self._archive() as archive:
            for about in itertools.chain.from_iterable(self._binaries.values()):
                yield _binary(self._checked(archive, about["member"]), about)

    def lacking_features(self) -> list[str]:
        """The CPU features that some of its binaries need and this CPU lacks."""
        needed = {name for each in self._binaries.values() for about in each for name in about["needs"]}
        return sorted(needed - cpu_features())

    def verify(self) -> None:
        """Check every member."""
        with self._archive() as archive:
            names = [name for name in archive.namelist() if name != MANIFEST and not name.endswith("/")]
            for name in dict.fromkeys([*self._checksums, *names]):
                self._checked(archive, name)

    def member(self, name: str) -> bytes:
        with self._archive() as archive:
            return self._checked(archive, name)

    def _checked(self, archive: zipfile.ZipFile, name: str) -> bytes:
        if name not in self._checksums:
            raise FormatError(f"{self.path}: {name!r} is not in its manifest. {_REMEDY}")
        data = self._read(archive, name)
        if hashlib.sha256(data).hexdigest() != self._checksums[name]:
            raise FormatError(f"{self.path}: {name} does not match its checksum. {_REMEDY}")
        return data

    def _manifest(self) -> dict[str, Any]:
        with self._archive() as archive:
            size = sum(each.file_size for each in archive.infolist())
            self._require_within_limits("its content", _expansion(size, self.path.stat().st_size))
            data = self._read(archive, MANIFEST)
        try:
            manifest = JsonText(data, f"{self.path}: {MANIFEST}").parse()
            if manifest["format"] != FORMAT or type(version := manifest["version"]) is not int or version < 1:
                raise ValueError("its format or version is wrong")
            refuse_newer(self.path, "the bundle format", version, VERSION)
            texts = [*manifest["sha256"].values(), *manifest["selectors"]]
            texts += [
                text
                for about in manifest["binaries"]
                for text in (about["variant"], about["member"], *about["needs"])
            ]
            for about in manifest["binaries"]:
                if about["member"].endswith(_GPU_CODE):
                    texts += [about["entry"], *about["symbols"].values()]
                if "triton" in about:
                    require_fields(about)
            if len(manifest["selectors"]) > MOST_SELECTORS:
                raise ValueError(f"it is over the limit of {MOST_SELECTORS} selectors")
            if not all(type(text) is str for text in texts):
                raise ValueError("a name or checksum is not text")
        except (ValueError, TypeError, KeyError, AttributeError) as cause:
            raise FormatError(
                f"{self.path}: {MANIFEST} is not that of a tunewell bundle ({cause!r}). {_REMEDY}"
            ) from None
        return dict(manifest)

    def _archive(self) -> zipfile.ZipFile:
        # Opened for each read, since threads and forked children would share one file's position.
        try:
            return zipfile.ZipFile(self.path)
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as cause:
            raise FormatError(
                f"{self.path}: is cut short, or is not a zip file ({cause}). {_REMEDY}"
            ) from None

    def _read(self, archive: zipfile.ZipFile, name: str) -> bytes:
        try:
            info = archive.getinfo(name)
            packed = min(info.compress_size, self.path.stat().st_size)  # A header may claim any size.
            self._require_within_limits(name, _excess_of_member(info, packed))
            with within_memory(f"{self.path}: {name}"), archive.open(name) as member:
                self._require_within_limits(name, _excess_of_values(info, member, packed))
                if name in _JSON_MEMBERS:
                    screen_if_large(member, info.file_size, f"{self.path}: {name}")
                return member.read(info.file_size + 1)
        except KeyError:
            raise FormatError(
                f"{self.path}: has no {name}, so it is not a whole tunewell bundle. {_REMEDY}"
            ) from None
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError) as cause:
            raise FormatError(f"{self.path}: {name} is damaged ({cause}). {_REMEDY}") from None

    def _require_within_limits(self, subject: str, excess: str) -> None:
        if excess:
            raise FormatError(f"{self.path}: {subject} {excess}. {_REMEDY}")


def _binary(image: bytes, about: Mapping[str, Any]) -> Binary:
    return Binary(image, {name: each for name, each in about.items() if name != "member"})


def _suffix(binary: Binary) -> str:
    if is_tritons(binary):
        return _TRITON_CODE
    if "source" in binary.about:  # A prototype
        return ".json"
    return _GPU_CODE if "entry" in binary.about else ".so"  # Only a GPU's code names its entry.


def _expansion(size: int, packed: int) -> str:
    is_over = size > max(ALWAYS_ALLOWED_BYTES, MOST_EXPANSION * packed)
    return f"expands over {MOST_EXPANSION} times, which is the limit" if is_over else ""


def _excess_of_member(info: zipfile.ZipInfo, packed: int) -> str:
    if info.file_size > LARGEST_MEMBER:
        return f"is over the limit of {LARGEST_MEMBER >> 20} MiB for a member"
    if info.filename.endswith(_SELECTOR) and info.file_size > LARGEST_SELECTOR:
        return f"is over the limit of {LARGEST_SELECTOR >> 20} MiB for a selector"
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return "is not packed with deflate, the only method whose expansion can be held to a limit"
    return _expansion(info.file_size, packed)


def _excess_of_values(info: zipfile.ZipInfo, member: IO[bytes], packed: int) -> str:
    most = max(_ALWAYS_ALLOWED_VALUES, _MOST_VALUES_A_BYTE * packed)
    if info.filename not in _JSON_MEMBERS or info.file_size <= most:
        return ""
    counts = (sum(map(piece.count, b",[{")) for piece in in_pieces(member))
    if any(total > most for total in itertools.accumulate(counts)):
        return f"expands to over {_MOST_VALUES_A_BYTE} values for each of its bytes, which is the limit"
    return ""


def pack(
    decisions: Iterable[StoredDecision],
    measurements: Iterable[Measurement],
    binaries: Iterable[Binary],
    selectors: Sequence[bytes],
) -> bytes:
    """A bundle's bytes, which depend on the contents alone. Members are named by their checksums."""
    members = {DATABASE: encode_database(decisions, measurements)}
    listed = {}
    for binary in binaries:
        name = f"binaries/{hashlib.sha256(binary.image).hexdigest()[:32]}{_suffix(binary)}"
        members[name] = binary.image
        about = {**binary.about, "member": name}
        listed[canonical(about)] = about
    models = {f"selectors/{hashlib.sha256(model).hexdigest()[:32]}{_SELECTOR}": model for model in selectors}
    members |= models
    manifest = {
        "format": FORMAT,
        "version": VERSION if any("triton" in about for about in listed.values()) else 1,
        "sha256": {name: hashlib.sha256(data).hexdigest() for name, data in members.items()},
        "binaries": [listed[text] for text in sorted(listed)],
        "selectors": list(models),
    }
    members[MANIFEST] = json.dumps(manifest, indent=1, sort_keys=True).encode() + b"\n"
    if len(models) > MOST_SELECTORS:
        raise Error(f"A bundle is limited to {MOST_SELECTORS} selectors. Make several, each with --kernel.")
    if max(map(len, members.values())) > LARGEST_MEMBER:
        raise Error(
            f"A bundle's member is limited to {LARGEST_MEMBER >> 20} MiB. Make several, each with --kernel."
        )
    packed = _zipped(members, zipfile.ZIP_DEFLATED)
    # A reader refuses what expands too far, as a large table of zeros would, so that is not compressed.
    return _zipped(members, zipfile.ZIP_STORED) if _shrank_too_far(members, packed) else packed


def _zipped(members: Mapping[str, bytes], method: int) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in sorted(members):
            info = zipfile.ZipInfo(name)  # Dated 1980, like every other.
            info.external_attr = 0o100644 << 16
            archive.writestr(info, members[name], method)
    return file.getvalue()


def _shrank_too_far(members: Mapping[str, bytes], packed: bytes) -> bool:
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        return bool(_expansion(sum(map(len, members.values())), len(packed))) or any(
            _expansion(each.file_size, each.compress_size)
            or _excess_of_values(each, io.BytesIO(members[each.filename]), each.compress_size)
            for each in archive.infolist()
        )
