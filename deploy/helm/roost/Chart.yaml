apiVersion: v2
name: roost
description: A Roost cluster whose workers are pods, made from a KubeRay manifest
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
