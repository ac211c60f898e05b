# Runs elastic.py as a PyTorchJob of Kubeflow's Training Operator v1: kubectl apply -f this file.
# It has not been run on a cluster. Its fields follow the operator's kubeflow.org/v1 API.
#
# Name your own image, with torch, ACCL and this checkout in /workspace. Start from the Dockerfile, or
# run `accl build-torch` in yours, so that a restarted pod need not compile the adapter.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: accl-elastic
spec:
  nprocPerNode: "8"
  # The operator hands these to torchrun as PET_* variables. The rendezvous is on worker 0.
  elasticPolicy:
    rdzvBackend: c10d
    minReplicas: 2
    maxReplicas: 4
    maxRestarts: 10
  pytorchReplicaSpecs:
    Worker:
      replicas: 4
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - name: pytorch # The operator looks for this name.
              image: registry.example.com/accl-training:1
              workingDir: /workspace
              command:
                - torchrun
                - examples/elastic.py
                - --device=cuda
                - --checkpoint=/checkpoints/accl-elastic/model.pt
              resources:
                limits:
                  nvidia.com/gpu: 8
              # ACCL needs no privileges, and no volume for /dev/shm.
              volumeMounts:
                - name: checkpoints
                  mountPath: /checkpoints
          volumes:
            - name: checkpoints
              persistentVolumeClaim:
                claimName: checkpoints # It must be ReadWriteMany.
