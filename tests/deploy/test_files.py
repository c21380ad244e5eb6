"""The Dockerfile, the compose file and the alert rules, checked by the programs that read them."""

import argparse
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from mindrec import Recommender
from mindrec.cli import deploy

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "deploy/alerts.yml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}


def run(program, *arguments, **options):
    if not shutil.which(program):
        give_up = pytest.fail if os.environ.get("MINDREC_TESTS_NEED_DEPLOY_TOOLS") else pytest.skip
        give_up(f"needs {program}, as from Debian's prometheus and docker-compose")
    command = [program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def parse_serve(words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    deploy.add_serve_arguments(parser)
    assert words[0] == "serve"
    return parser.parse_args(words[1:])


def test_the_alerts_fire_when_they_should_and_not_before():
    cases = list(Path(__file__).parent.glob("alerts*-test.yml"))
    done = run("promtool", "test", "rules", *cases)
    assert done.returncode == 0, done.stdout + done.stderr
    groups = [group for path in cases for group in yaml.safe_load(path.read_text())["tests"]]
    checks = [check for group in groups for check in group["alert_rule_test"]]
    for does_fire in (True, False):
        names = {each["alertname"] for each in checks if ("exp_alerts" in each) == does_fire}
        assert names == set(RULES)


def test_prometheus_takes_its_settings():
    done = run("promtool", "check", "config", "--syntax-only", ROOT / "deploy/prometheus.yml")
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_alerts_read_only_metrics_that_a_server_has(saved):
    from fastapi.testclient import TestClient

    Recommender.load(saved).set_placement("home", {}).save(saved)
    args = parse_serve(["serve", "--model", str(saved), "--events", "--update-every", "1h"])
    with TestClient(deploy._build_app(args, None)) as client:
        client.post("/recommend", json={"user": 1})
        metrics = client.get("/metrics").text
    expressions = " ".join(rule["expr"] for rule in RULES.values())
    assert set(re.findall(r"mindrec_\w+", expressions)) <= set(re.findall(r"^\w+", metrics, re.M))
    for kinds in re.findall(r'kind=~"(.*?)"', expressions):
        assert all(f'mindrec_problem{{kind="{kind}"}}' in metrics for kind in kinds.split("|"))


def test_the_runbook_says_what_to_do_about_each_alert():
    assert set(re.findall(r"`(Mindrec\w+)`", (ROOT / "docs/runbook.md").read_text())) == set(RULES)


def test_the_compose_file_is_valid_and_needs_its_secrets(tmp_path):
    shutil.copy(ROOT / "compose.yaml", tmp_path)  # away from a developer's .env
    variables = {"PATH": os.environ["PATH"], "MINDREC_API_KEY": "sesame"}
    command = ["docker-compose", "--profile", "monitoring", "config"]
    assert "POSTGRES_PASSWORD" in run(*command, cwd=tmp_path, env=variables).stderr

    done = run(*command, cwd=tmp_path, env=variables | {"POSTGRES_PASSWORD": "p@ss/word"})
    assert done.returncode == 0, done.stderr
    services = yaml.safe_load(done.stdout)["services"]
    assert set(services) == {"mindrec", "database", "prometheus"}
    assert services["mindrec"]["environment"]["PGPASSWORD"] == "p@ss/word"
    assert parse_serve(services["mindrec"]["command"]).update_every == "1h"


def test_the_image_copies_what_the_package_needs_and_starts_a_server():
    text = (ROOT / "Dockerfile").read_text()
    copied = {name for line in re.findall(r"^COPY (.*) \S+$", text, re.M) for name in line.split()}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    assert all((ROOT / name).exists() for name in copied)
    assert re.search(r"torch==([\d.]+)", text)[1] in (ROOT / "Makefile").read_text()
    args = parse_serve(json.loads(re.search(r"^CMD (.*)", text, re.M)[1]))
    assert (args.no_key, args.port) == (False, 8000)
