apiVersion: v2
name: moray
description: Serve a Mixture-of-Experts model with Moray, as a KubeRay RayService
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
