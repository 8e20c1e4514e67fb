# Two pods of eight GPUs, one process each. Set the image, the claim and the arguments, then:
#   kubectl apply -f deploy/job.yaml
# The pods join by hand, so they need no access to the Kubernetes API.
apiVersion: v1
kind: Service
metadata:
  name: trainer
spec:
  # A headless service gives each pod a name, from the moment that it starts.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: trainer
---
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  completionMode: Indexed
  # These two and --num_processes must agree.
  completions: 2
  parallelism: 2
  # When one process dies the others exit. All are started again, and resume from the workdir.
  backoffLimit: 20
  podFailurePolicy:
    rules:
      # Status 2 is a mistake in the config, which no restart mends.
      - action: FailJob
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      subdomain: trainer
      restartPolicy: Never
      # SIGTERM makes the run save and stop.
      terminationGracePeriodSeconds: 300
      containers:
        - name: trainer
          image: YOUR_IMAGE # With mesh-trainer and jax[cuda] installed.
          command: [trainer, train]
          args:
            - llama_8b
            - mesh.mdl=4
            - microbatches=32
            - data.path=/shared/tokens.npy
            - data.vocab_size=128256
            - --workdir=/shared/runs/llama
            - --coordinator=trainer-0.trainer:8476
            - --num_processes=2
            - --process_id=$(INDEX)
          env:
            - name: INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: memory, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: YOUR_CLAIM # ReadWriteMany: every pod writes its own shards.
        - name: memory
          emptyDir: {medium: Memory}
