N ?= 256

main: stencil.f90 main.f90 tuned.rsp
	gfortran @tuned.rsp stencil.f90 main.f90 -o $@

tuned.rsp: stencil.f90 kernels.py
	tunewell tune kernels.py:laplacian --problem n=$(N)
	tunewell export kernels.py:laplacian --problem n=$(N) -o $@
