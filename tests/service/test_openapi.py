"""The OpenAPI document is whole, and its examples are true."""

import json
import re

import httpx
import pytest
from jsonschema import Draft202012Validator

from docs.spec_reference import SCHEMA
from tests.service.jobs import problem


@pytest.fixture(scope="module")
def document(service):
    return httpx.get(f"{service.url}/openapi.json", trust_env=False).json()


def operations(document):
    return {
        operation["operationId"]: operation
        for methods in document["paths"].values()
        for operation in methods.values()
    }


def examples_of(holder):
    named = {name: each["value"] for name, each in holder.get("examples", {}).items()}
    return named | ({"example": holder["example"]} if "example" in holder else {})


def body_examples(document, operation_id):
    content = operations(document)[operation_id]["requestBody"]["content"]
    return examples_of(next(iter(content.values())))


def validate(document, value, schema):
    Draft202012Validator(schema | {"components": document["components"]}).validate(value)


def test_the_document_defines_all_that_it_refers_to(document):
    used = set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document)))
    assert {"JobSpec", "Problem"} <= used == set(document["components"]["schemas"])


def test_each_operation_has_a_plain_id_a_description_a_known_tag_and_its_statuses(document):
    tags = {tag["name"] for tag in document["tags"] if tag["description"]}
    assert len(operations(document)) == sum(map(len, document["paths"].values()))
    for name, operation in operations(document).items():
        assert re.fullmatch(r"[a-z]+(_[a-z]+){1,2}", name) and operation["description"], name
        assert len(operation["tags"]) == 1 and operation["tags"][0] in tags, name
        assert all(map(str.isdigit, operation["responses"])), name
        is_open = name in ("check_health", "get_job_schema")
        assert operation.get("security") == (None if is_open else [{"token": []}]), name
        assert ("401" in operation["responses"]) != is_open, name
    assert document["components"]["securitySchemes"]["token"]["scheme"] == "bearer"


def test_all_that_is_json_has_an_example_and_each_example_fits_its_schema(document):
    for name, operation in operations(document).items():
        holders = [("parameter", each) for each in operation.get("parameters", ())]
        for message in (operation.get("requestBody", {}), *operation["responses"].values()):
            holders += message.get("content", {}).items()
        for kind, holder in holders:
            assert examples_of(holder) or "json" not in kind, f"{name}: add one to api/examples/"
            for example in examples_of(holder).values():
                validate(document, example, holder["schema"])


def test_the_example_stream_has_each_type_of_event(document):
    schema = document["components"]["schemas"]["Event"]
    answer = operations(document)["stream_events"]["responses"]["200"]["content"]
    lines = re.findall(r"^data: (.*)", answer["text/event-stream"]["example"], re.MULTILINE)
    for events in (schema["examples"], list(map(json.loads, lines))):
        assert {event["type"] for event in events} == set(schema["discriminator"]["mapping"])
        for event in events:
            validate(document, event, schema)


@pytest.mark.parametrize(
    "name", ["new", "blocks", pytest.param("pretrained", marks=pytest.mark.exhaustive)]
)
def test_an_example_spec_is_accepted_once_the_example_file_is_sent(document, jobs, name):
    specs = body_examples(document, "submit_job")
    assert set(specs) == {"new", "blocks", "pretrained"}
    [sha256] = operations(document)["upload_file"]["parameters"]
    assert (
        jobs.upload(body_examples(document, "upload_file")["example"].encode()) == sha256["example"]
    )
    jobs.api.post("/plans", json=specs[name]).raise_for_status()
    job_id = jobs.api.post("/jobs", json=specs[name]).raise_for_status().json()["id"]
    for changes in body_examples(document, "resume_job").values():
        jobs.cancel(job_id)
        jobs.resume(job_id, **changes)
    jobs.cancel(job_id)


def test_the_example_problem_is_what_the_server_says(document, jobs):
    answer = operations(document)["submit_job"]["responses"]["422"]["content"]
    refused = jobs.api.post("/jobs", json=jobs.spec(optimizer={"beta": 1}))
    assert problem(refused, 422) == answer["application/problem+json"]["example"]


def test_the_specs_schema_needs_no_token(service):
    assert httpx.get(f"{service.url}/schema/job.json", trust_env=False).text == SCHEMA.read_text()
