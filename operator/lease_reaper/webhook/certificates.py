"""Creates and renews the webhook's certificate, in installations without cert-manager.

Helm renders an empty Secret and no `caBundle`, so that its output never changes. The first replica
to find the certificate missing or old writes a new one, and the other replicas' writes then fail
with a conflict. The bundle keeps the previous certificate, which a replica may serve until its next
check.
"""

import asyncio
import base64
import logging
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from lease_reaper.kube.api import SECRETS, WEBHOOKS, Api, ApiError, Body, Login
from lease_reaper.runtime import clock, tasks

log = logging.getLogger(__name__)

LIFETIME, RENEWAL = timedelta(days=90), timedelta(days=60)
_CLOCK_SKEW = timedelta(hours=1)
# How often the certificate is checked. If a deployment tool erases the `caBundle`, it is back
# within this time.
_INTERVAL_SECONDS = 30


class Certificates:
    """Keeps the certificate current in its Secret, in the `caBundle`, and in a local file.

    `name` is that of the Service and the MutatingWebhookConfiguration. The Secret is
    `NAME-webhook`.
    """

    def __init__(self, api: Api, name: str, file: Path) -> None:
        self._api = api
        self._name = name
        self._namespace = Login().namespace()
        self._file = file

    async def run(self) -> None:
        backoff = tasks.Backoff(1, _INTERVAL_SECONDS)
        while True:
            try:
                await self.reconcile()
            except ApiError as error:
                if error.status != 409:
                    log.warning("The webhook's certificate was not brought up to date. %s", error)
                await asyncio.sleep(backoff.next())
            else:
                backoff.reset()
                await asyncio.sleep(_INTERVAL_SECONDS)

    async def reconcile(self) -> None:
        """Renew, publish, then serve. The API server must trust a certificate before it sees it."""
        data = await self._renewed()
        await self._publish(data["ca.crt"])
        fresh = self._file.with_suffix(".new")
        fresh.touch(mode=0o600)
        fresh.write_bytes(base64.b64decode(data["tls.crt"]) + base64.b64decode(data["tls.key"]))
        fresh.replace(self._file)

    async def _renewed(self) -> Body:
        """Return the Secret's data, after replacing the certificate if it is missing or old."""
        name, host = f"{self._name}-webhook", f"{self._name}.{self._namespace}.svc"
        if not (secret := await self._api.get(SECRETS, self._namespace, name)):
            raise ApiError(404, f"The Secret {name} does not exist. Run helm upgrade.")
        data: Body = secret.get("data") or {}
        now = datetime.fromtimestamp(clock.wall_time(), UTC)
        present = _read(data)
        if present and now - present.not_valid_before_utc < RENEWAL and _host_of(present) == host:
            return data
        certificate, key = _self_signed(host, now)
        earlier = present.public_bytes(serialization.Encoding.PEM) if present else b""
        files = {"tls.crt": certificate, "tls.key": key, "ca.crt": certificate + earlier}
        data = {name: base64.b64encode(content).decode() for name, content in files.items()}
        await self._api.replace(SECRETS, {**secret, "data": data})
        log.info("The webhook has a new certificate, for %d days.", LIFETIME.days)
        return data

    async def _publish(self, bundle: str) -> None:
        if not (configuration := await self._api.get(WEBHOOKS, None, self._name)):
            raise ApiError(404, f"There is no MutatingWebhookConfiguration {self._name}.")
        clients = [each["clientConfig"] for each in configuration["webhooks"]]
        if any(each.get("caBundle") != bundle for each in clients):
            for each in clients:
                each["caBundle"] = bundle
            await self._api.replace(WEBHOOKS, configuration)


def _read(data: Body) -> x509.Certificate | None:
    """The certificate in the Secret's data, or None if it, its key or the bundle is invalid."""
    try:
        certificate, key, bundle = (
            base64.b64decode(data[x]) for x in ("tls.crt", "tls.key", "ca.crt")
        )
        serialization.load_pem_private_key(key, None)
        return x509.load_pem_x509_certificate(certificate) if certificate in bundle else None
    except (KeyError, TypeError, ValueError):
        return None


def _host_of(certificate: x509.Certificate) -> str | None:
    for extension in certificate.extensions:
        if isinstance(extension.value, x509.SubjectAlternativeName):
            return next(iter(extension.value.get_values_for_type(x509.DNSName)), None)
    return None


def _self_signed(host: str, now: datetime) -> tuple[bytes, bytes]:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "ray-lease-reaper")])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    return certificate.public_bytes(pem), private
