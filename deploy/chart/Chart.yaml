apiVersion: v2
name: profilerd
description: An always-on, system-wide eBPF profiler on every node
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
