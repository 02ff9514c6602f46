defaults:
  - /defaults/projected_gradient@_here_
