{{- define "ebpf-egress.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "ebpf-egress.settings" -}}
{{- $own := dict "state_dir" "/var/lib/ebpf-egress" "credentials_dir" "/etc/ebpf-egress/credentials" -}}
{{- range $key := list "state_dir" "credentials_dir" "contracts_dir" -}}
{{- if hasKey $.Values.settings $key -}}
{{- fail (printf "settings.%s is a path inside the containers, and is fixed; see stateDir, credentials and contracts" $key) -}}
{{- end -}}
{{- end -}}
{{ mustToPrettyJson (merge $own .Values.settings) }}
{{- end }}

{{/* This is the version of MutatingAdmissionPolicy to install, or nothing. */}}
{{- define "ebpf-egress.mutationVersion" -}}
{{- if and .Values.gate.enabled (ne .Values.gate.mutation "never") -}}
{{- if .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy" -}}
v1
{{- else if .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy" -}}
v1beta1
{{- else if eq .Values.gate.mutation "always" -}}
v1
{{- end -}}
{{- end -}}
{{- end }}
