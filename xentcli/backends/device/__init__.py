"""The cuda and sycl backends: one kernel source and one host pipeline, with an adapter for each."""
