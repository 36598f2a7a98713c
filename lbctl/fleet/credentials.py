"""The certificates and the password for etcd. Their files may be replaced at any time."""

import ssl
from pathlib import Path

from lbctl.config.fleet import Fleet
from lbctl.fleet.failures import EtcdError

_MAX_PASSWORD_BYTES = 4096


class Credentials:
    def __init__(self, settings: Fleet) -> None:
        self._settings, self.user = settings, settings.user
        self._loaded: tuple[object, ssl.SSLContext] | None = None

    def login(self) -> dict[str, str | None]:
        password = self._settings.password
        if path := self._settings.password_file:
            try:
                with Path(path).open("rb") as file:
                    content = file.read(_MAX_PASSWORD_BYTES)
            except OSError as error:
                raise _unusable("password_file", path, error) from None
            password = content.decode("utf-8-sig", errors="replace").rstrip("\r\n")
        return {"name": self.user, "password": password}

    def tls(self) -> ssl.SSLContext:
        stamps = [self._stamp(key) for key in ("ca_file", "cert_file", "key_file")]
        if not self._loaded or self._loaded[0] != stamps:
            self._loaded = stamps, self._load()
        return self._loaded[1]

    def _stamp(self, key: str) -> int | None:
        path = getattr(self._settings, key)
        try:
            return Path(path).stat().st_ctime_ns if path else None
        except OSError as error:
            raise _unusable(key, path, error) from None

    def _load(self) -> ssl.SSLContext:
        settings = self._settings
        try:
            context = ssl.create_default_context(cafile=settings.ca_file)
        except OSError as error:
            raise _unusable("ca_file", settings.ca_file, error) from None
        if settings.cert_file:
            try:  # with no password at all, OpenSSL would ask for one on the terminal
                context.load_cert_chain(settings.cert_file, settings.key_file, password="")
            except OSError as error:
                raise _unusable("cert_file", settings.cert_file, error) from None
        return context


def _unusable(key: str, path: str | None, error: OSError) -> EtcdError:
    cause = error.strerror
    if isinstance(error, ssl.SSLError):
        cause = "it must be a PEM certificate"
        cause += ", with its unencrypted key in it or in key_file" * (key == "cert_file")
    return EtcdError(f"fleet.{key} {path} cannot be used: {cause}")
