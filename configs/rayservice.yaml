# For KubeRay 1.5.1 or later. Push the image of configs/Dockerfile, put its name in below, and:
#   kubectl create secret generic warmfleet --from-env-file ~/.warmfleet.env
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: warmfleet
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: warmfleet
        import_path: warmfleet.cluster.application:build
        args:
          model: Qwen/Qwen3-4B-Instruct-2507
          device: cuda
          workers: 2
          max_workers: 8
          routers: 2
          redis: redis://warmfleet-redis:6379
          # api_key_file: /etc/warmfleet/keys  # From the secret warmfleet-keys
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: head
              image: warmfleet:latest
              envFrom: &secrets [{secretRef: {name: warmfleet}}]
              env: &fast-path
                - {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                # HAProxy would log each path to syslog, and a stored response's id is its key.
                - {name: RAY_SERVE_HAPROXY_LOG_TARGET, value: /dev/null}
                # HAProxy reloads when a router comes or goes, and cuts open replies this long after.
                # It is the highest request_timeout_s. A router's port would else be held as long.
                - {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "1000000"}
                - {name: RAY_SERVE_PORT_QUARANTINE_S, value: "150"}
                # As many connections as the limit on open files allows, and silent ones are
                # dropped. Serve has no switch for the last two settings, so they follow `balance`.
                - {name: RAY_SERVE_HAPROXY_MAXCONN, value: "0"}
                - {name: RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S, value: "150"}
                - name: RAY_SERVE_HAPROXY_BALANCE_ALGORITHM
                  value: |
                    leastconn
                    timeout http-request 10s
                    global
                    fd-hard-limit 65536
                # A cold or busy machine starts slowly, and Serve would give up on its proxy.
                - {name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S, value: "60"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &key-mounts [{name: keys, mountPath: /etc/warmfleet, readOnly: true}]
          volumes: &key-volumes [{name: keys, secret: {secretName: warmfleet-keys, optional: true}}]
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: warmfleet:latest
                envFrom: *secrets
                env: *fast-path
                resources:
                  limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
                volumeMounts: *key-mounts
            volumes: *key-volumes
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: warmfleet-redis
spec:
  serviceName: warmfleet-redis
  selector:
    matchLabels: {app: warmfleet-redis}
  template:
    metadata:
      labels: {app: warmfleet-redis}
    spec:
      containers:
        - name: redis
          image: redis:7
          args: [--appendonly, "yes", --requirepass, $(PASSWORD)]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: warmfleet, key: WARMFLEET_REDIS_PASSWORD}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: warmfleet-redis
spec:
  selector: {app: warmfleet-redis}
  ports: [{port: 6379}]
