"""Submits the manifests to a real kube-apiserver and etcd on loopback. No controller runs, so no pod starts."""

import copy
import secrets
import ssl
import subprocess
from contextlib import ExitStack, suppress

import httpx
import pytest
import yaml

from benchmarks.harness.certificates import create_certificate
from benchmarks.harness.polling import wait_until
from benchmarks.harness.servers import ROOT
from serve_app.cli.serve import find_free_port

pytestmark = pytest.mark.slow

PROGRAM_DIRECTORY = ROOT / ".venv-kubernetes/bin"
STARTUP_TIMEOUT_S = 180
COLLECTION_PATHS = {
    "CustomResourceDefinition": "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
    "RayService": "/apis/ray.io/v1/namespaces/default/rayservices",
    "PersistentVolumeClaim": "/api/v1/namespaces/default/persistentvolumeclaims",
    "Pod": "/api/v1/namespaces/default/pods",
}


def create_resource(client, resource, dry_run=True):
    parameters = {"fieldValidation": "Strict", "dryRun": "All" if dry_run else []}
    return client.post(COLLECTION_PATHS[resource["kind"]], params=parameters, json=resource)


def list_pods(service):
    """The CRD checks only the types of a pod template. The rest is checked when KubeRay creates the pod."""
    cluster = service["spec"]["rayClusterConfig"]
    templates = [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]
    return [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": template["metadata"] | {"name": "ray"},
            "spec": template["spec"],
        }
        for template in copy.deepcopy(templates)
    ]


@pytest.fixture(scope="module")
def client(shared_data_directory, tmp_path_factory):
    if not PROGRAM_DIRECTORY.is_dir():
        pytest.skip("`make slow-models` installs kube-apiserver and etcd")
    directory = tmp_path_factory.mktemp("kubernetes")
    certificate_path, key_path = create_certificate(directory, "server")
    token = secrets.token_hex()
    (directory / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    etcd_url = f"http://127.0.0.1:{find_free_port()}"
    port = find_free_port()
    arguments_by_program = {
        "etcd": f"""--listen-client-urls={etcd_url} --advertise-client-urls={etcd_url}
            --listen-peer-urls=http://127.0.0.1:{find_free_port()}""",
        # The controller that creates the default ServiceAccount does not run.
        "kube-apiserver": f"""--etcd-servers={etcd_url} --bind-address=127.0.0.1 --secure-port={port}
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
            --tls-cert-file=server.crt --tls-private-key-file=server.key --token-auth-file=tokens.csv
            --service-account-issuer=https://localhost --service-account-key-file=server.crt
            --service-account-signing-key-file={key_path.name} --disable-admission-plugins=ServiceAccount""",
    }
    with ExitStack() as stack:
        processes = []
        for program, arguments in arguments_by_program.items():
            log_file = stack.enter_context((directory / f"{program}.log").open("w"))
            command = [PROGRAM_DIRECTORY / program, *arguments.split()]
            processes.append(stack.enter_context(subprocess.Popen(command, cwd=directory, stderr=log_file)))
            stack.callback(processes[-1].kill)
        client = httpx.Client(
            base_url=f"https://127.0.0.1:{port}",
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=certificate_path),
            trust_env=False,
            timeout=60,
        )

        def is_available(path):
            assert all(process.poll() is None for process in processes), f"see the logs in {directory}"
            with suppress(httpx.TransportError):
                return client.get(path).is_success
            return False

        wait_until(lambda: is_available("/api/v1/namespaces/default"), STARTUP_TIMEOUT_S, 0.5)
        definition = yaml.load((shared_data_directory / "specs/ray.io_rayservices.yaml").read_text(), yaml.CSafeLoader)
        create_resource(client, definition, dry_run=False).raise_for_status()
        wait_until(lambda: is_available(COLLECTION_PATHS["RayService"]), STARTUP_TIMEOUT_S, 0.5)
        yield client


@pytest.fixture(params=sorted(ROOT.glob("k8s/rayservice-*.yaml")), ids=lambda path: path.stem)
def resources(request):
    return list(yaml.safe_load_all(request.param.read_text()))


def test_api_server_accepts_manifest_and_its_pods_without_warnings(client, resources):
    for resource in [*resources, *list_pods(resources[0])]:
        response = create_resource(client, resource)
        assert response.status_code == 201, response.text
        assert "warning" not in response.headers


def test_api_server_rejects_unknown_field_and_missing_volume(client, resources):
    service = resources[0]
    pod = list_pods(service)[0]
    del pod["spec"]["volumes"]
    assert "volumeMounts[0].name: Not found" in create_resource(client, pod).json()["message"]
    service["spec"]["serveConfigV3"] = ""
    assert 'unknown field "spec.serveConfigV3"' in create_resource(client, service).json()["message"]
