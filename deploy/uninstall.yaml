# uninstall.sh runs this on every node, and deletes it when each is clean. Add imagePullSecrets if the image needs them.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: fairlead-uninstall
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: fairlead-uninstall
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 100%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: fairlead-uninstall
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 1
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      securityContext:
        seccompProfile:
          type: RuntimeDefault
        seLinuxOptions:
          type: spc_t
      initContainers:
        - name: remove
          image: registry.example/fairlead:0.1.0
          # If kube-proxy serves its metrics elsewhere than on 127.0.0.1:10249, add --metrics-bind-address.
          command: [fairlead, --uninstall, --ebpf-pin-dir=/host/bpf/fairlead]
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              # BPF is for handing the edge path's open connections to conntrack.
              add: [NET_ADMIN, NET_RAW, BPF]
          volumeMounts:
            - name: xtables-lock
              mountPath: /run/xtables.lock
            - name: bpf
              mountPath: /host/bpf
      containers:
        # A DaemonSet's pod may not end. This waits on an input that never comes, and makes the pod ready.
        - name: done
          image: registry.example/fairlead:0.1.0
          command: [/bin/sh, -c, read line]
          stdin: true
          securityContext:
            runAsUser: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
      volumes:
        - name: xtables-lock
          hostPath:
            path: /run/xtables.lock
            type: FileOrCreate
        - name: bpf
          hostPath:
            path: /sys/fs/bpf
            type: Directory
