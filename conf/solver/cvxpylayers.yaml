defaults:
  - /defaults/cvxpylayers@_here_
