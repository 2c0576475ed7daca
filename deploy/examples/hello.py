"""roost run --cluster deploy/examples/cluster.yaml deploy/examples/hello.py"""

import roost

roost.init()


@roost.remote(num_cpus=1)
def square(number):
    return number * number


@roost.remote(num_gpus=0.5)
class Model:
    def gpus(self):
        return roost.get_gpu_ids()


print("Squares:", roost.get([square.remote(number) for number in range(8)]))

models = [Model.remote() for _ in range(2)]
print("Two models share a GPU:", roost.get([model.gpus.remote() for model in models]))
