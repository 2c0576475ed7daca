"""The API server of the Kubernetes cluster that was given for testing, and how to reach it."""

import asyncio
import json
import subprocess
from pathlib import Path

import requests
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config import load_kube_config


class ControlPlane:
    """The server and the administrator's credentials of a kubeconfig's current context."""

    def __init__(self, kubeconfig):
        view = ["kubectl", f"--kubeconfig={kubeconfig}", "config", "view", "--minify", "--flatten"]
        self._config = json.loads(subprocess.check_output([*view, "--output=json"]))
        self._loaded = Configuration()
        asyncio.run(load_kube_config(kubeconfig, None, self._loaded, persist_config=False))
        self.url, self.ca = self._loaded.host, Path(self._loaded.ssl_ca_cert)

    def write_kubeconfig(self, path, namespace, token=None):
        """Write a kubeconfig for a token's holder, or else for the administrator."""
        user = {"token": token} if token else self._config["users"][0]["user"]
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": self._config["clusters"][0]["cluster"]}],
            "users": [{"name": "test", "user": user}],
            "contexts": [{"name": "test", "context": context}],
        }
        path.touch(mode=0o600)
        path.write_text(json.dumps(config))
        return path

    def session(self):
        session, loaded = requests.Session(), self._loaded
        # No proxy, and no other CA, from the environment.
        session.trust_env, session.verify = False, str(self.ca)
        session.cert = loaded.cert_file and (loaded.cert_file, loaded.key_file)
        session.headers["Authorization"] = loaded.api_key.get("BearerToken")
        return session
