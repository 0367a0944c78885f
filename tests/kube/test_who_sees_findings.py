"""Only someone who may read a team's reports gets its names from the operator."""

import json

import pytest

from lease_reaper.controller.findings_endpoint import _Caller
from lease_reaper.sidecar_contract import key_digest
from tests.kube.site import Site, cluster_spec
from tests.pods.laptop import RULES, log_in
from tests.support.product import token_in
from tests.support.waiting import until

LIST_REPORTS = {"apiGroups": ["leasereaper.dev"], "resources": ["leasereports"], "verbs": ["list"]}


@pytest.mark.parametrize("has_cluster_role", [False, True])
def test_findings_are_shown_by_namespace_to_those_who_may_list_its_reports(
    site, tmp_path, has_cluster_role
):
    other = Site(site.plane, tmp_path)
    site.create("RayCluster", "ours", cluster_spec())
    other.create("RayCluster", "theirs", cluster_spec())
    reader = token_in(log_in(site.plane, site.namespace, "reader", [LIST_REPORTS]))
    pod = token_in(log_in(site.plane, site.namespace, "pod", RULES))
    values = {"watchNamespace": [site.namespace, other.namespace]}
    with site.operator(values | {"singleNamespaceInstall": not has_cluster_role}) as operator:
        until(lambda: operator.document()["complete"], "both clusters")
        for token, expected in [(None, 401), ("no-such-token", 401), (pod, 403)]:
            code, text = operator.get("/findings", token)
            assert (code, "ours" in text, "theirs" in text) == (expected, False, False)

        text = operator.get("/findings", reader)[1]
        seen = json.loads(text)
        assert [each["name"] for each in seen["clusters"]] == ["ours"]
        assert (seen["complete"], seen["hidden_clusters"]) == (False, 1)
        assert other.namespace not in text
        everything = json.loads(operator.get("/findings", token_in(site.plane.kubeconfig))[1])
        assert (len(everything["clusters"]), everything["complete"]) == (2, True)

        site.until_status("ours", mode="audit")
        key = site.report("ours")["metadata"]["uid"]
        policy = operator.get(f"/policy?namespace={site.namespace}&cluster=ours&fresh=true")[1]
        assert (json.loads(policy)["findings_key_digest"], key in policy) == (
            key_digest(key),
            False,
        )
    assert reader not in operator.output


async def test_a_caller_is_never_checked_with_the_operators_certificate(plane, tmp_path):
    config = json.loads(plane.kubeconfig.read_text())
    pem = str(plane.folder / "server.pem")
    config["users"][0]["user"] |= {"client-certificate": pem, "client-key": pem}
    (tmp_path / "config").write_text(json.dumps(config))
    theirs = await _Caller(kubeconfig=str(tmp_path / "config"), token="abc").configuration()
    assert (theirs.cert_file, theirs.key_file, theirs.refresh_api_key_hook) == (None, None, None)
    assert theirs.api_key == {"BearerToken": "Bearer abc"}
