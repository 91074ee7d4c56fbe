"""Calls the C++ operator eagerly and from a graph. Without --fixed, it reads its result too early."""

import sys

import tensorflow as tf

operators = tf.load_op_library("./device_add.so")


def doubled(values):
    return operators.device_add(values, values, wait="--fixed" in sys.argv)


numbers = tf.range(4.0)
print(doubled(numbers).numpy().tolist())
print(tf.function(lambda values: doubled(doubled(values)))(numbers).numpy().tolist())
