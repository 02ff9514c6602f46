defaults:
  - /defaults/structural@_here_
