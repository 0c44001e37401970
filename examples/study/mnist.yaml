# MNIST 4 against 9, after Harutyunyan et al. (2021). From the repository root:
#   lightning-cmi study examples/study/mnist.yaml
# To read MNIST from a folder instead of downloading it, add --dataset.folder=PATH
folder: runs/mnist-4-9
module:
  class_path: examples.study.mnist.SmallCNN
  init_args: {lr: 0.001}
dataset:
  class_path: examples.study.mnist.FoursAndNines
trainer:
  max_epochs: 100
loader:
  batch_size: 128
n: [75, 250]
k1: 5
k2: 30
every_n_epochs: 10
