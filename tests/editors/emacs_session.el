;;; emacs_session.el --- Debug a script with dap-mode in batch, and print what Emacs sees  -*- lexical-binding: t -*-

;; emacs --batch -l emacs_session.el SETUP.el SCRIPT.py LINE
;; It asks for the condition of a breakpoint on LINE.

(package-initialize)
(require 'json)

(defun session-await (what test)
  "Process output until TEST returns something, and return that."
  (let ((deadline (+ (float-time) 120)) result)
    (while (not (setq result (funcall test)))
      (when (> (float-time) deadline) (error "Timed out waiting for %s" what))
      (accept-process-output nil 0.1))
    result))

(defun session-request (command arguments)
  (let (answer)
    (dap--send-message (dap--make-request command arguments) (lambda (reply) (setq answer reply)) (dap--cur-session))
    (gethash "body" (session-await command (lambda () answer)))))

(defun session-describe-stop (expression)
  "Wait for a stop, and return its line, its reason and the value of EXPRESSION there."
  (let* ((frame (session-await "a stop" (lambda () (dap--debug-session-active-frame (dap--cur-session)))))
         (thread (dap--debug-session-thread-id (dap--cur-session)))
         (value (session-request "evaluate" (list :expression expression :frameId (gethash "id" frame) :context "watch"))))
    (list :line (gethash "line" frame)
          :reason (gethash thread (dap--debug-session-thread-states (dap--cur-session)))
          :value (gethash "result" value))))

(defun session-continue ()
  (let ((stopped-at (dap--debug-session-active-frame (dap--cur-session))))
    (dap-continue (dap--cur-session) (dap--debug-session-thread-id (dap--cur-session)))
    (session-await "the resume" (lambda () (not (eq stopped-at (dap--debug-session-active-frame (dap--cur-session))))))))

(pcase-let ((`(,setup ,script ,line) command-line-args-left))
  (setq command-line-args-left nil)
  (load setup nil t)
  (find-file script)
  (forward-line (1- (string-to-number line)))
  (dap-breakpoint-add)
  (call-interactively #'dap-breakpoint-condition)
  (dap-debug (copy-tree (cdr (assoc "torch-dap: this file" dap-debug-template-configurations))))
  (let* ((session (dap--cur-session))
         (in-gutter (session-describe-stop "scale"))
         (at-harm (progn (session-continue) (session-describe-stop "variance"))))
    (session-continue)
    (session-await "the end" (lambda () (not (dap--session-running session))))
    (terpri)
    (princ (json-encode (vector in-gutter at-harm)))))
