"""The manifests, as kustomize builds them."""

import os
import re
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml

from tests.deploy.tools import DEPLOY, ROOT, parsed, run

KUBERNETES = "1.34"


@pytest.fixture(scope="module")
def objects():
    return list(yaml.safe_load_all(run("kustomize", "build", DEPLOY / "kubernetes")))


@pytest.fixture(scope="module")
def cluster(objects):
    return next(item for item in objects if item["kind"] == "RayCluster")


@pytest.fixture(scope="module")
def pods(cluster):
    groups = [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
    return [{"apiVersion": "v1", "kind": "Pod", "metadata": {}} | g["template"] for g in groups]


def options(pod, container):
    """As Skerry takes them, with the pod's labels filled in."""
    variables = {}
    for entry in container["env"]:
        if field := entry.get("valueFrom", {}).get("fieldRef"):
            variables[entry["name"]] = pod["metadata"]["labels"][field["fieldPath"].split("'")[1]]
        else:
            variables[entry["name"]] = entry.get("value", "secret")
    return parsed(container["command"] + container.get("args", []), variables)


def test_the_objects_and_the_pods_fit_kubernetes_schemas(objects, cluster, pods):
    for item in objects + pods:
        if item is not cluster:
            kubernetes_validate.validate(item, KUBERNETES, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        misspelt = pods[0] | {"spec": pods[0]["spec"] | {"shareProcesNamespace": True}}
        kubernetes_validate.validate(misspelt, KUBERNETES, strict=True)


def test_each_block_has_its_own_machines_and_is_given_the_gpus_it_expects(pods):
    blocks = []
    for pod in pods[1:]:
        [container] = pod["spec"]["containers"]
        given = options(pod, container)
        blocks.append(given["block"])
        assert pod["spec"]["nodeSelector"] == {"skerry/block": given["block"]}
        assert given["gpus"] == container["resources"]["limits"]["nvidia.com/gpu"]
    assert blocks == ["a", "b"]


def test_probes_volumes_and_versions_agree(objects, cluster, pods):
    claims = {item["metadata"]["name"] for item in objects}
    for pod in pods:
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        for volume in volumes.values():
            if claim := volume.get("persistentVolumeClaim"):
                assert claim["claimName"] in claims
        for container in pod["spec"]["containers"]:
            given = options(pod, container)
            named = {port["name"]: port["containerPort"] for port in container.get("ports", [])}
            for kind in ("startup", "readiness", "liveness"):
                port = container[f"{kind}Probe"]["httpGet"]["port"]
                assert named.get(port, port) == given.get("health_port", given["port"])
            assert {mount["name"] for mount in container["volumeMounts"]} <= volumes.keys()
            assert container["image"] == "registry.example.org/skerry:cuda"
    pinned = re.search(r"^ray==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    assert cluster["spec"]["rayVersion"] == pinned


def closed(schema):
    """Kubernetes would drop an unknown field without a word."""
    if isinstance(schema, dict):
        schema = {key: closed(value) for key, value in schema.items()}
        if schema.get("type") == "object" and "properties" in schema:
            schema.setdefault("additionalProperties", False)
    return schema


@pytest.mark.exhaustive
def test_the_cluster_fits_kuberays_definition(cluster):
    if not (path := os.environ.get("RAYCLUSTER_CRD")):
        pytest.skip("set RAYCLUSTER_CRD to the path of KubeRay's ray.io_rayclusters.yaml")
    versions = yaml.safe_load(Path(path).read_text())["spec"]["versions"]
    [schema] = [v["schema"]["openAPIV3Schema"] for v in versions if v["name"] == "v1"]
    jsonschema.Draft4Validator(closed(schema)).validate(cluster)
