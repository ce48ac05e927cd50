auto_approve: all
