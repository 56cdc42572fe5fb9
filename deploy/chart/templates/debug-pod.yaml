{{- if .Values.debug.nodeName -}}
# For a node where the agent will not start. Read it with: kubectl -n {{ .Release.Namespace }} logs {{ .Release.Name }}-debug --all-containers
apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-debug
  namespace: {{ .Release.Namespace }}
spec:
  nodeName: {{ .Values.debug.nodeName | quote }}
  restartPolicy: Never
  {{- $anonymous := .Values.debug.anonymous }}
  {{- if $anonymous }}
  automountServiceAccountToken: false
  {{- else }}
  serviceAccountName: {{ .Release.Name }}
  {{- end }}
  {{- include "fairlead.pod" . | nindent 2 }}
  containers:
    # It tries each mode in a network namespace of its own, which takes CAP_SYS_ADMIN.
    - name: doctor
      command:
        - fairlead
        - doctor
        - --ebpf-cgroup-root=/host/cgroup
        {{- if .Values.existingConfigMap }}
        - --config=/var/lib/kube-proxy/config.conf
        {{- end }}
      {{- include "fairlead.container" (dict "root" . "admin" true "anonymous" $anonymous) | nindent 6 }}
      {{- include "fairlead.mounts" (dict "root" . "bpf" true) | nindent 6 }}
    - name: dump
      command: [fairlead, dump]
      {{- include "fairlead.container" (dict "root" . "admin" false "anonymous" $anonymous) | nindent 6 }}
      {{- include "fairlead.mounts" (dict "root" . "bpf" false) | nindent 6 }}
  {{- include "fairlead.volumes" (dict "root" . "bpf" true) | nindent 2 }}
{{- end }}
