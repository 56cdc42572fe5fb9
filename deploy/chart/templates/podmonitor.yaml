{{- if .Values.monitoring.podMonitor -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "fairlead.monitoringMetadata" . | nindent 2 }}
spec:
  # The job is named kube-proxy, which stock dashboards and alerts select, as Fairlead's do.
  jobLabel: k8s-app
  selector:
    matchLabels:
      {{- include "fairlead.selector" . | nindent 6 }}
  podMetricsEndpoints:
    # In the series by Service, `namespace` is the Service's and not the pod's.
    - honorLabels: true
      {{- if not (include "fairlead.surges" .) }}
      port: metrics
      {{- end }}
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
        {{- if include "fairlead.surges" . }}
        # The pod declares no port.
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_container_name]
          regex: fairlead
        {{- range $pattern, $host := dict "([0-9.]+)" "$1" "(.*:.*)" "[$1]" }}
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_ip]
          regex: {{ quote $pattern }}
          replacement: "{{ $host }}:{{ $.Values.metrics.port }}"
          targetLabel: __address__
        {{- end }}
        {{- end }}
{{- end }}
