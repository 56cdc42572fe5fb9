{{- $bpf := eq .Values.mode "ebpf" -}}
{{- $surges := include "fairlead.surges" . -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "fairlead.metadata" . | nindent 2 }}
    k8s-app: kube-proxy
spec:
  selector:
    matchLabels:
      {{- include "fairlead.selector" . | nindent 6 }}
      k8s-app: kube-proxy
  updateStrategy:
    {{- $strategy := deepCopy .Values.updateStrategy }}
    {{- if $surges }}
    {{- $_ := set $strategy.rollingUpdate "maxUnavailable" 0 }}
    {{- end }}
    {{- toYaml $strategy | nindent 4 }}
  template:
    metadata:
      labels:
        {{- include "fairlead.selector" . | nindent 8 }}
        # Stock monitoring selects this.
        k8s-app: kube-proxy
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      {{- include "fairlead.pod" . | nindent 6 }}
      nodeSelector:
        {{- merge dict .Values.nodeSelector (ternary .Values.canary.nodeLabel dict .Values.canary.enabled) | toYaml | nindent 8 }}
      {{- with .Values.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if .Values.tuneKernel }}
      initContainers:
        - name: tune-kernel
          # A container that is not privileged has these read-only. This opens them in its own mount namespace.
          command:
            - /bin/sh
            - -ec
            - |
              for path in /proc/sys/net /sys/module; do
                mount --bind $path $path
                mount -o remount,bind,rw $path
              done
              exec fairlead --init-only "$@"
            - tune-kernel
          args:
            {{- include "fairlead.args" . | nindent 12 }}
          {{- include "fairlead.container" (dict "root" . "admin" true) | nindent 10 }}
          {{- include "fairlead.mounts" (dict "root" . "bpf" $bpf) | nindent 10 }}
      {{- end }}
      containers:
        - name: fairlead
          command: [fairlead]
          args:
            {{- include "fairlead.args" . | nindent 12 }}
          {{- include "fairlead.container" (dict "root" . "admin" (or $bpf .Values.probeFromPods)) | nindent 10 }}
          {{- include "fairlead.mounts" (dict "root" . "bpf" $bpf) | nindent 10 }}
          {{- if .Values.probeFromPods }}
            - name: pod-networks
              mountPath: /run/netns
              readOnly: true
              mountPropagation: HostToContainer
          {{- end }}
          {{- if $surges }}
            - name: probe
              mountPath: /probe
          {{- else }}
          # On the host's network this claims the port, so no second pod is scheduled beside it.
          ports:
            - name: metrics
              containerPort: {{ .Values.metrics.port }}
          {{- end }}
          # Not /healthz, which also fails while the node drains.
          livenessProbe:
            httpGet:
              path: /livez
              port: {{ .Values.health.port }}
            timeoutSeconds: 5
            failureThreshold: 12
          readinessProbe:
            {{- if $surges }}
            # The port would be answered by the old pod.
            exec:
              command: [fairlead, ready, /probe/socket]
            timeoutSeconds: 5
            {{- else }}
            httpGet:
              path: /readyz
              port: {{ .Values.health.port }}
            {{- end }}
            periodSeconds: 2
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
      {{- include "fairlead.volumes" (dict "root" . "bpf" $bpf) | nindent 6 }}
      {{- if .Values.probeFromPods }}
        - name: pod-networks
          hostPath:
            path: /run/netns
            type: DirectoryOrCreate
      {{- end }}
      {{- if $surges }}
        - name: probe
          emptyDir: {}
      {{- end }}
