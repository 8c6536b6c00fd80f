"""Self-signed TLS certificates."""

import subprocess
from pathlib import Path


def create_certificate(directory: Path, name: str) -> tuple[Path, Path]:
    """Write a self-signed certificate for localhost and 127.0.0.1, and return its path and its key's."""
    certificate_path = directory / f"{name}.crt"
    key_path = directory / f"{name}.key"
    command = ["openssl", "req", "-x509", "-noenc", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-subj", f"/CN={name}", "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"]
    command += ["-addext", "keyUsage=digitalSignature,keyCertSign", "-out", str(certificate_path)]
    command += ["-keyout", str(key_path)]
    subprocess.run(command, check=True, capture_output=True)
    return certificate_path, key_path
