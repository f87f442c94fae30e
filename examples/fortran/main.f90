! The program that the winner is built into. The Laplacian of x**2 is 2.
program main
  use stencil
  implicit none
  integer, parameter :: n = 16
  real :: u(-3:n + 4, -3:n + 4, -3:n + 4), v(n, n, n)
  integer :: i

  do i = -3, n + 4
    u(i, :, :) = i**2
  end do
  call laplacian(n, u, v)
  print '(a, f4.2)', 'mean: ', sum(v) / size(v)
end program
