from pathlib import Path

import pytest
import yaml

from components.lifecycle import exit_codes
from launcher.schedulers import find_scheduler
from launcher.schedulers.kubernetes import manifests
from launcher.schedulers.kubernetes.api import GROUPS
from launcher.schedulers.kubernetes.checkup import RIGHTS, check_fabric
from launcher.schedulers.kubernetes.reach import check_reach
from tests.support.launches import forget_aws_settings, launch_in
from trainer.errors import ConfigError


@pytest.fixture
def launch(tmp_path, monkeypatch):
    forget_aws_settings(monkeypatch)
    return lambda **keys: launch_in(tmp_path, **keys)


def pod_of(launch):
    return manifests.job(launch)["spec"]["template"]["spec"]


def test_leaving_and_disruptions_are_free_and_a_failed_run_fails_the_job(launch):
    rules = manifests.job(launch())["spec"]["podFailurePolicy"]["rules"]
    actions = {
        code: rule["action"] for rule in rules for code in rule.get("onExitCodes", {}).get("values", ())
    }
    assert (actions[exit_codes.LEFT], actions[exit_codes.FAILED]) == ("Ignore", "FailJob")
    assert {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]} in rules


@pytest.mark.parametrize(("nodes", "may_fail"), [("2-5", 3), (4, 0)])
def test_the_job_outlives_flaky_nodes_down_to_its_minimum(launch, nodes, may_fail):
    assert manifests.job(launch(resources={"nodes": nodes}))["spec"]["maxFailedIndexes"] == may_fail


@pytest.mark.parametrize(("lost", "indexes"), [((), 3), ((0,), 4), ((3, 1), 5), ((3,), 3)])
def test_scaling_counts_only_the_indexes_that_can_run(lost, indexes):
    expected = {"completions": indexes, "parallelism": indexes, "maxFailedIndexes": indexes - 2}
    assert manifests.sized(3, 2, lost) == expected


def test_annotations_go_on_the_job_beside_our_own(launch):
    elastic = {"kueue.x-k8s.io/elastic-job": "true"}
    own = manifests.job(launch())["metadata"]["annotations"]
    assert (
        manifests.job(launch(kubernetes={"annotations": elastic}))["metadata"]["annotations"] == own | elastic
    )


def test_pods_stay_out_of_a_mesh_unless_the_template_says_otherwise(launch):
    def choices(**kubernetes):
        metadata = manifests.job(launch(kubernetes=kubernetes))["spec"]["template"]["metadata"]
        return metadata["labels"].get("sidecar.istio.io/inject"), metadata["annotations"]["linkerd.io/inject"]

    overlay = {"labels": {"sidecar.istio.io/inject": None}, "annotations": {"linkerd.io/inject": "enabled"}}
    assert choices() == ("false", "disabled")
    assert choices(pod_template={"metadata": overlay}) == (None, "enabled")


def with_limit(name):
    return {"spec": {"containers": [{"name": "trainer", "resources": {"limits": {name: 1}}}]}}


@pytest.mark.parametrize(
    ("nodes", "gpus", "template", "warned"),
    [
        ("1-2", 8, {}, True),
        (2, 8, with_limit("example.com/default-library"), True),
        (1, 8, {}, False),
        (2, 0, {}, False),
        (2, "auto", {}, False),
        (2, 8, with_limit("vpc.amazonaws.com/efa"), False),
        (2, 8, with_limit("rdma/hca_shared_devices_a"), False),
        (2, 8, {"metadata": {"annotations": {"k8s.v1.cni.cncf.io/networks": "fabric"}}}, False),
    ],
)
def test_doctor_warns_of_gpu_nodes_that_would_talk_over_tcp(launch, nodes, gpus, template, warned):
    made = launch(resources={"nodes": nodes, "gpus": gpus}, kubernetes={"pod_template": template})
    findings = check_fabric(made.spec, manifests.job(made))
    assert [(one.level, "pod_template" in one.remedy) for one in findings] == [("warning", True)] * warned


def test_a_pod_gets_its_resources_shared_memory_and_time_to_save_but_no_token(launch):
    pod = pod_of(
        launch(resources={"gpus": 8, "cpus": 1.5, "memory": "32Gi"}, recovery={"grace_period": "5m"})
    )
    assert pod["containers"][0]["resources"] == {
        "requests": {"cpu": "1500m", "memory": "32Gi", "nvidia.com/gpu": 8},
        "limits": {"memory": "32Gi", "nvidia.com/gpu": 8},
    }
    assert pod["tolerations"] == [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    assert {"name": "shared-memory", "emptyDir": {"medium": "Memory"}} in pod["volumes"]
    assert pod["terminationGracePeriodSeconds"] > 300
    assert pod["automountServiceAccountToken"] is False


def test_a_dry_run_keeps_text_as_text_and_names_secrets_without_showing_them(launch):
    env = {"PLAIN": "$(HOME) $$", "HF_TOKEN": "hidden-value"}
    text = find_scheduler("kubernetes").render(launch(env=env, storage="/mnt/$(HOME)"))
    job, _ = yaml.safe_load_all(text)
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert {"name": "PLAIN", "value": "$$(HOME) $$$$"} in container["env"]
    assert "/mnt/$$(HOME)/run" in container["args"]
    assert container["envFrom"] == [{"secretRef": {"name": job["metadata"]["name"]}}]
    assert "HF_TOKEN" in text
    assert "hidden-value" not in text


def test_only_peers_and_scrapes_are_admitted(launch):
    made = launch(metrics={"port": 9500}, kubernetes={"metrics_namespace": "monitoring"})
    policy, template = manifests.network_policy(made)["spec"], manifests.job(made)["spec"]["template"]
    peers, scrapes = policy["ingress"]
    assert policy["podSelector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
    assert peers == {"from": [{"podSelector": policy["podSelector"]}]}
    assert scrapes["ports"] == [{"protocol": "TCP", "port": 9500}]
    assert "monitoring" in scrapes["from"][0]["namespaceSelector"]["matchLabels"].values()
    assert template["metadata"]["annotations"]["prometheus.io/port"] == "9500"
    assert template["spec"]["containers"][0]["ports"] == [{"name": "metrics", "containerPort": 9500}]


def test_the_overlay_adds_changes_and_removes_and_keeps_the_rest(launch):
    overlay = {
        "securityContext": {"runAsUser": None, "fsGroup": 7},
        "containers": [{"name": "trainer", "resources": {"limits": {"rdma/hca": 1}}}, {"name": "side"}],
        "volumes": [{"name": "data", "nfs": {"server": "files", "path": "/"}}],
    }
    pod = pod_of(launch(resources={"gpus": 1}, kubernetes={"pod_template": {"spec": overlay}}))
    assert pod["securityContext"].keys() == {"runAsNonRoot", "runAsGroup", "seccompProfile", "fsGroup"}
    assert pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 1, "rdma/hca": 1}
    assert [one["name"] for one in pod["containers"]] == ["trainer", "side"]
    assert [one["name"] for one in pod["volumes"]] == ["shared-memory", "scratch", "data"]


def test_an_overlays_variables_do_not_displace_the_runs_secret(launch):
    more = {"configMapRef": {"name": "settings"}}
    overlay = {"spec": {"containers": [{"name": "trainer", "envFrom": [more]}]}}
    made = launch(env={"HF_TOKEN": "x"}, kubernetes={"pod_template": overlay})
    own = {"secretRef": {"name": manifests.job(made)["metadata"]["name"]}}
    assert pod_of(made)["containers"][0]["envFrom"] == [own, more]


@pytest.mark.parametrize(
    ("section", "complaint"),
    [
        ({"namespace": "My Team"}, "is no Kubernetes name"),
        ({"volumes": [{"path": "/data"}]}, "exactly one of"),
        ({"volumes": [{"path": "data", "claim": "c"}]}, "absolute path"),
        ({"volumes": [{"path": "/a", "claim": "c"}, {"path": "/a/", "claim": "d"}]}, "mounted twice"),
        ({"pod_template": {"affinity": {}}}, "put it under `metadata` or `spec`"),
        ({"pod_template": {"spec": {"containers": [{"image": "side"}]}}}, "needs a `name`"),
        (
            {"pod_template": {"spec": {"containers": [{"env": [{"name": "HF_TOKEN", "value": "x"}]}]}}},
            "looks like a secret",
        ),
    ],
)
def test_mistakes_in_the_section_are_reported_with_their_line(launch, section, complaint):
    with pytest.raises(ConfigError, match=rf"spec\.yaml:\d+: kubernetes\..*{complaint}"):
        launch(kubernetes=section)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"image": None}, "needs an `image`"),
        ({"storage": "/home/me/runs"}, "a folder of this machine"),
        ({"storage": "/tmp/runs"}, "a folder of this machine"),
        ({"storage": "/mnt2", "kubernetes": {"volumes": [{"path": "/mnt", "claim": "c"}]}}, "a folder of"),
        ({"storage": "s3://b", "s3": {"endpoint": "http://localhost:9000"}}, "kubernetes.s3_endpoint"),
        ({"storage": "s3://b", "env": {"HF_TOKEN": "x"}}, "no credentials"),
    ],
)
def test_what_pods_could_not_use_is_refused_without_a_cluster(launch, keys, complaint):
    with pytest.raises(ConfigError, match=complaint):
        find_scheduler("kubernetes").check(launch(**keys))


@pytest.mark.parametrize(
    "keys",
    [
        {"storage": "/mnt/runs", "kubernetes": {"volumes": [{"path": "/mnt", "claim": "c"}]}},
        {"storage": "s3://b", "kubernetes": {"service_account": "trainer"}},
        {"storage": "s3://b", "kubernetes": {"copy_credentials": True}},
        {"storage": "s3://b", "env": {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key"}},
    ],
)
def test_a_shared_volume_or_a_bucket_with_credentials_is_accepted(launch, keys):
    made = launch(**keys)
    assert check_reach(made.spec, manifests.job(made)) is None


def test_the_shipped_role_grants_exactly_what_doctor_asks_for(pytestconfig):
    role = next(yaml.safe_load_all(Path(pytestconfig.rootpath, "k8s/base/rbac.yaml").read_text()))
    granted = {
        (*rule["apiGroups"], resource): tuple(rule["verbs"])
        for rule in role["rules"]
        for resource in rule["resources"]
    }
    assert granted == {(GROUPS.get(resource, ""), resource): verbs for resource, verbs in RIGHTS.items()}
