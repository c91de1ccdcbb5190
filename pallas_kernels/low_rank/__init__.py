"""`dplr`: a recurrence whose transition is diagonal plus rank one."""
