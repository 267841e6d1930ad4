"""Propagation among real variables: Gaussian beliefs, and expectations by quadrature."""
