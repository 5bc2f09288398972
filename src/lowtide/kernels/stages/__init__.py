"""The kernels. Each function here emits the code of one stage for exact shapes and strides."""
