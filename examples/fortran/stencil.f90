! The Laplacian of a cube to eighth order, as in a seismic wave solver. With no macros it is not tiled.
#ifndef TILE_J
#define TILE_J n
#endif
#ifndef TILE_K
#define TILE_K n
#endif

module stencil
  implicit none
  real, parameter :: c(0:4) = [-205.0 / 24, 8.0 / 5, -1.0 / 5, 8.0 / 315, -1.0 / 560]
contains
  subroutine laplacian(n, u, v)
    integer, intent(in) :: n
    real, intent(in) :: u(-3:n + 4, -3:n + 4, -3:n + 4)
    real, intent(out) :: v(n, n, n)
    integer :: i, j, k, j0, k0, r
    real :: total

    !$omp parallel do collapse(2) private(total)
    do k0 = 1, n, TILE_K
      do j0 = 1, n, TILE_J
        do k = k0, min(k0 + TILE_K - 1, n)
          do j = j0, min(j0 + TILE_J - 1, n)
            do i = 1, n
              total = c(0) * u(i, j, k)
              do r = 1, 4
                total = total + c(r) * (u(i - r, j, k) + u(i + r, j, k) + u(i, j - r, k) + u(i, j + r, k) &
                                        + u(i, j, k - r) + u(i, j, k + r))
              end do
              v(i, j, k) = total
            end do
          end do
        end do
      end do
    end do
  end subroutine
end module
